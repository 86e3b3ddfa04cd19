import re
import subprocess

from specrace.entrypoints.cli import console

# Without the special token, a reply's text gives back the same tokens.
FLAGS = ["--seed", "1", "--max-tokens", "10", "--logit-bias", "0=-inf"]


def contents(request):
    return [message["content"] for message in request["prompt"]]


def test_each_turn_sees_the_earlier_ones_and_reuses_their_cache(cli, requests, draft):
    status, out, err = cli("chat", "--draft", draft, *FLAGS, stdin=b"one\n\ntwo")
    assert status == 0
    assert contents(requests[1]) == ["one", out[:10], "two"]
    assert [message["role"] for message in requests[1]["prompt"]] == ["user", "assistant", "user"]
    # The first prompt, and all of its reply but the last token, which the model never read.
    assert re.findall(r"(\d+) of \d+ prompt tokens cached", err) == [str(len("U:one\nA:") + 9)]


def test_commands(cli, requests):
    status, _, err = cli("chat", "--system", "be brief", *FLAGS, stdin=b"one\n/clear\n/help\n/two b\n/exit\nthree\n")
    assert status == 0
    assert [contents(request) for request in requests] == [["be brief", "one"], ["be brief", "/two b"]]
    assert "/clear starts again" in err


def test_a_failed_turn_leaves_the_chat_as_it_was(cli, requests):
    status, out, err = cli("chat", *FLAGS, stdin=b"one\n" + b"x" * 600 + b"\ntwo\n")
    assert contents(requests[-1]) == ["one", out[:10], "two"]
    assert "maximum context length is 512" in err
    assert (status, len(out)) == (1, 22)


def test_a_stopped_reply_is_remembered_as_far_as_it_got(cli, requests, monkeypatch):
    written = []

    def write(text):
        written.append(text)
        if len(written) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(console, "write", write)
    assert cli("chat", *FLAGS, stdin=b"one\ntwo\n").status == 0
    assert contents(requests[1]) == ["one", "".join(written[:3]), "two"]


def test_flags_that_suit_only_one_reply_are_refused(cli):
    for flags in ["--logprobs", "1"], ["--trace"], ["--prediction", "old.txt"]:
        status, _, err = cli("chat", *flags)
        assert status == 2 and err.startswith("specrace: No such option") and flags[0] in err


def test_a_pipe_gets_each_reply_before_it_sends_the_next_line(spawn):
    process = spawn("chat", "--max-tokens", "2", "--logit-bias", "4=99", stdin=subprocess.PIPE)
    process.stdin.write(b"one\n")
    process.stdin.flush()
    assert process.stdout.readline() == b"dd\n"
    assert process.communicate(b"two\n", timeout=60)[0] == b"dd\n"
