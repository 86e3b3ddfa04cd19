"""A trace shows characters that span several tokens, and names no file of the server."""

from support.scripts import write_byte_script
from support.serving import serving

# The second token ends one character and begins the next. The drafter always guesses the model's next token.
PIECES = [b"\xe4\xbd", b"\xa0\xf0", b"\x9f", b"\x98", b"\x80!", b"a", b"b", b"c", b"d", b"e", b"f", b"g", b"h", b"i"]
LABELS = ["<E4><BD>", "你<F0>", "<9F>", "<98>", "😀!", *"abcdefghi"]
SOURCES = {2: "my notes", 4: "/srv/secret", 6: "secret.txt", 8: "C:\\secret", 10: "secret:12", 12: "~secret"}
DRAFTER = f"""
from specrace import Drafter, TokenTree

class Next(Drafter):
    def propose(self, requests, budgets):
        trees = [TokenTree(request.tokens[-1]) for request in requests]
        for tree in trees:
            token = tree.tokens[0] + 1
            tree.add(0, token, source={SOURCES}.get(token))
        return trees
"""


def test_labels_follow_each_path_and_only_plain_names_of_sources_pass(tmp_path):
    (tmp_path / "drafter.py").write_text(DRAFTER)
    flags = "--draft", f"{tmp_path}/drafter.py:Next", "--tree=chain:1", "--threads=1"
    with serving("--model", write_byte_script(tmp_path / "model", PIECES), *flags) as server:
        body = {"prompt": "x", "temperature": 0, "max_tokens": 20, "trace": True}
        trace = server.post("/v1/completions", body)["choices"][0]["trace"]
    rounds = trace["rounds"]
    assert [label for traced in rounds for label in traced["output_labels"]] == [*LABELS[1:], "<eos>"]
    assert [traced["labels"] for traced in rounds[:3]] == [LABELS[0:2], LABELS[2:4], LABELS[4:6]]
    assert rounds[0]["output_texts"] == ["\ufffd\ufffd", "\ufffd"]
    assert [token["source"] for token in trace["tokens"]][1::2] == ["my notes", *["corpus"] * 5, "Next"]
    assert "secret" not in str(trace)
