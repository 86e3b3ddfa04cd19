"""`specrace chat` at a keyboard: its commands, and then its keys on a real terminal."""

import json
import signal
import stat

import pytest

from specrace.entrypoints.cli import terminal_chat
from specrace.entrypoints.cli.commands import generate


@pytest.fixture(autouse=True)
def history(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECRACE_HISTORY", str(tmp_path / "history"))
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")  # Our terminal never says where its cursor is.
    monkeypatch.chdir(tmp_path)
    return tmp_path / "history"


@pytest.fixture
def chat(cli, monkeypatch):
    """Runs a chat in which these messages are typed, and returns its stderr. The model always says "dd"."""

    def chat(*messages, answer=b""):
        monkeypatch.setattr(generate, "_chat_from_pipe", terminal_chat.chat_at_terminal)
        monkeypatch.setattr(terminal_chat, "typed_messages", lambda commands: messages)
        status, _, err = cli("chat", "--max-tokens=2", "--logit-bias=4=99", "--top-p=0.9", stdin=answer)
        assert status == 0
        return err

    return chat


def contents(request):
    return [message["content"] for message in request["prompt"]]


def test_it_opens_with_the_model_the_drafter_and_the_settings(chat, target):
    lines = chat().splitlines()
    assert lines[:3] == [f"Loading {target}", f"Model: {target}", "Drafter: none"]
    assert "temperature 0.8," in lines[3] and "top_p 0.9" in lines[3]


def test_a_mistyped_command_is_never_sent(chat, requests):
    err = chat(
        "/sytem be brief", "/Hepl", "/save/a.json", "/", "/etc/hosts is a file", '"""/clear"""', "/bye", "too late"
    )
    assert "did you mean /system?" in err and "did you mean /help?" in err
    assert [contents(request)[-1] for request in requests] == ["/etc/hosts is a file", "/clear"]


def test_set_changes_a_setting_and_a_bad_value_changes_nothing(chat, requests):
    changes = ["/set temp .5", "/set parameter top_k 3", "/set top-p default", "/set seed=4"]
    err = chat(*changes, "/set temperature -1", "/set temprature 2", "/set top_k many", "hello")
    params = requests[0]["params"]
    assert (params.temperature, params.top_k, params.top_p, params.seed) == (0.5, 3, 0.95, 4)
    assert "temperature 0.5, top_k 3, top_p 0.95, min_p 0.05" in err and err.count("presence_penalty") == 4
    assert err.count("specrace: ") == 3 and "did you mean temperature?" in err


def test_system_is_set_replaced_and_removed_within_a_chat(chat, requests):
    chat("/system be brief", "one", '/system "be kind"', "two", "/clear", '/system ""', "three")
    assert list(map(contents, requests)) == [["be brief", "one"], ["be kind", "one", "dd", "two"], ["three"]]


def test_a_saved_chat_is_a_plain_list_and_goes_on_after_loading(chat, requests, tmp_path):
    chat("/system be brief", "one", "/save my chat.json")
    saved = json.loads((tmp_path / "my chat.json").read_text())
    assert saved == [
        {"role": role, "content": text} for role, text in [("system", "be brief"), ("user", "one"), ("assistant", "dd")]
    ]
    (tmp_path / "notepad.json").write_text(json.dumps(saved), encoding="utf-16")
    for name in "'my chat.json'", "notepad.json":
        chat(f"/load {name}", "two")
        assert contents(requests[-1]) == ["be brief", "one", "dd", "two"]


def test_a_chat_that_an_earlier_release_saved_goes_on(chat, requests, request):
    """Commit dd79b48 wrote the file. Never make it again."""
    chat(f"/load {request.path.with_name('saved_chat.json')}", "two")
    assert contents(requests[0]) == ["be brief", "café?", "dd", "two"]


def test_loading_keeps_the_system_message_and_the_form_of_calls(chat, tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [{"role": "user", "content": "one"}, {"role": "assistant", "tool_calls": [call]}]
    (tmp_path / "old.json").write_text(json.dumps(messages))
    chat("/system be brief", "/load old.json", "/save new.json")
    assert json.loads((tmp_path / "new.json").read_text()) == [{"role": "system", "content": "be brief"}, *messages]


@pytest.mark.parametrize("text", ["{", "[1]", '[{"content": "a"}]', '{"a": 1}', ""])
def test_a_faulty_file_is_named_and_leaves_the_chat_as_it_was(chat, requests, tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    assert "bad.json" in chat("one", "/load bad.json", "two").partition("specrace: ")[2]
    assert contents(requests[-1]) == ["one", "dd", "two"]


def test_saving_asks_before_it_replaces_a_file(chat, tmp_path):
    (tmp_path / "old").write_text("precious")
    for answer, expected in (b"n\n", "precious"), (b"y\n", "[]\n"):
        chat("/save old", answer=answer)
        assert (tmp_path / "old").read_text() == expected


def test_a_chat_is_not_saved_under_the_name_of_another_format(chat, tmp_path):
    assert "promises a document; name it chat.json" in chat("one", "/save chat.md")
    assert list(tmp_path.iterdir()) == []


def test_what_a_command_would_drop_is_pointed_out(chat, requests, tmp_path):
    (tmp_path / "body").write_text(json.dumps({"messages": [{"role": "user", "content": "one"}], "top_k": 3}))
    err = chat("/load body", "/clear the table", "/exit codes", "two")
    assert "not used (top_k)" in err and "/clear takes no text" in err and "/exit takes no text" in err
    assert contents(requests[0]) == ["one", "two"]


def test_lines_that_are_typed_while_the_model_loads_or_replies_are_all_sent(spawn, terminal, tmp_path):
    terminal.type(b"one\rtwo\r/save chat\r/bye\r")
    process = spawn("run", "--max-tokens=2", "--logit-bias=4=99", **terminal.streams)
    terminal.read_through(b"Saved 4 messages")
    assert process.wait(60) == 0
    assert [message["content"] for message in json.loads((tmp_path / "chat").read_text())] == ["one", "dd", "two", "dd"]


def send(terminal, keys):
    terminal.read_through(b"\x1b[?2004h")  # prompt_toolkit turns on bracketed paste when it starts to read.
    terminal.type(keys)


def test_keys_clear_continue_and_recall_a_message(spawn, terminal, history, tmp_path):
    flags = ["--max-tokens=2", "--logit-bias=4=99"]
    process = spawn("run", *flags, **terminal.streams)
    for keys in (
        b"half a line\x03",
        b"a\x1b\rb\r",
        b'"""c\rd"""\r',
        b"\x1b[200~e\nf\x1b[201~\r",
        b"/save one\r",
        b"\x04",
    ):
        send(terminal, keys)
    assert process.wait(60) == 0
    assert [each["content"] for each in json.loads((tmp_path / "one").read_text())[::2]] == ["a\nb", "c\nd", "e\nf"]
    assert stat.S_IMODE(history.stat().st_mode) == 0o600

    (tmp_path / "one").unlink()
    process = spawn("chat", *flags, **terminal.streams)
    send(terminal, b"x")
    terminal.read_through(b"x")  # By now it has read the history.
    terminal.type(b"\x7f\x1b[A\r")
    terminal.read_through(b"Saved 0 messages in one")


def test_ctrl_c_twice_on_an_empty_line_exits(spawn, terminal):
    process = spawn("chat", **terminal.streams)
    send(terminal, b"\x03")
    terminal.read_through(b"press Ctrl-C again")
    send(terminal, b"\x03")
    assert process.wait(60) == 130


def test_ctrl_c_stops_a_reply_and_ctrl_d_the_chat(spawn, terminal):
    process = spawn("chat", "--logit-bias", "4=99", **terminal.streams)
    for _ in range(2):
        send(terminal, b"hi\r")
        terminal.read_through(b"dddddddd")
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in terminal.read_through(b"Stopped")
    send(terminal, b"\x04")
    assert process.wait(60) == 0
