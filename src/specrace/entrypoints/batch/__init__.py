"""Offline jobs: a file of prompts in, a file of replies out, resumable after any failure.

    input_file -> job -> decoding (in this process, or through on_ray) -> job -> output_file (-> output_table)

The output is the only state. Each of its rows says which input and which settings made it, so the work that is left is
whatever the input has and the output lacks.
"""
