"""Check a GPU's bits against the CPU's, and measure its speed against the bars, with random weights and no network.

    make gpu-check
    make gpu-check ARGS="--device opencl:1"
    make gpu-check ARGS="--parts 8B --profile --models FOLDER"

It takes 10 GB in the temporary folder. Each part has a process and a time limit of its own, so a crash or a hang loses
only that part's remaining rows. The exit status is 1 if bits differ or the sanitizer finds an error, and 2 if a part
crashed or could not compare any logits. A missed bar of speed leaves it at 0.
"""
