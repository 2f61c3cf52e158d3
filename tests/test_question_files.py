"""Context, question and answer files, as people save them."""

import bz2
import gzip
import json

import pytest
from support import refused

pytest.importorskip("pydantic")
from treedecode.questions.answer_file import AnswerFile
from treedecode.questions.question import Answer
from treedecode.questions.question_file import read_questions
from treedecode.questions.text_files import read_context

LINES = ["Zo\u00eb  wrote\tthis. ", "\u65e5\u672c\u8a9e\u2028e\u0301"]
FORMS = {
    "clean": (lambda text: f"{text}\n".encode(), None),
    "no last newline": (str.encode, None),
    "Windows": (lambda text: f"{text}\n\n \n".replace("\n", "\r\n").encode("utf-8-sig"), None),
    "UTF-16": (lambda text: text.encode("utf-16"), "utf-16"),
}


def written(folder, name, content):
    (path := folder / name).parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(("save", "encoding"), FORMS.values(), ids=FORMS)
def test_every_form_reads_alike(tmp_path, save, encoding):
    assert read_context([written(tmp_path, "a.txt", save("\n".join(LINES)))], encoding) == "\n".join(LINES)
    as_json = (json.dumps({"prompt": line.strip()}, ensure_ascii=False) for line in LINES)
    for name, lines in {"q.txt": LINES, "q.JSONL": as_json}.items():
        questions = read_questions(written(tmp_path, name, save("\n\n".join(lines))), encoding, {})
        assert [(question.id, question.prompt) for question in questions] == [(1, LINES[0].strip()), (2, LINES[1])]


def test_a_folder_is_read_in_the_order_of_its_names(tmp_path):
    for name in ("b.txt", "a/2.txt", "a/1.txt", ".hidden"):
        written(tmp_path, name, name)
    assert read_context([tmp_path], None) == "a/1.txt\n\na/2.txt\n\nb.txt"


def test_each_file_loses_its_own_byte_order_mark(tmp_path):
    files = [written(tmp_path, name, name.encode("utf-8-sig")) for name in ("b", "a")]
    assert read_context(files, None) == "b\n\na"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a b.pdf", b"%PDF-1.7\n", "`pdftotext -layout '.*a b.pdf' text.txt`"),
        ("a.docx", b"PK\x03\x04\x14\0", "`pandoc "),
        ("a.txt.gz", gzip.compress(b"text"), "`gzip -dc "),
        ("a.txt", bz2.compress(b"text"), "`bzip2 -dc "),
        ("a.txt", "Zo\u00eb".encode("cp1252"), "not UTF-8 .*--encoding"),
        ("a.txt", "text".encode("utf-16"), "a.txt' is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "NUL bytes"),
        ("a.txt", b"\xef\xbb\xbf\r\n", "is empty"),
    ],
    ids=range(8),
)
def test_what_is_not_text_is_refused(tmp_path, name, content, cause):
    with refused(naming=cause):
        read_context([written(tmp_path, name, content)], None)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a",}', "is not JSON"),
        ('"a"', "must be an object"),
        ('{"question": "a"}', "question: .*not supported"),
        ('{"id": 7}', "either a prompt or messages"),
        ('{"prompt": "a", "temperature": -1}', "temperature: "),
        ('{"prompt": "a", "id": "1"}', "also that of line 1"),
        ('{"messages": [{"role": "user"}]}', "messages.0.content: "),
        ('{"prompt": "\\ud800"}', "UTF-8|unicode"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with refused(naming=f"line 3 of .*({cause})"):
        read_questions(written(tmp_path, "q.jsonl", f'{{"prompt": "a"}}\n\n{line}\n'), None, {})


def test_a_rerun_answers_the_rest_wherever_the_file_was_torn(tmp_path):
    questions = read_questions(written(tmp_path, "q.txt", "\n".join(LINES)), None, {"n": 2})

    def run(settings="same", model="same", asked=questions):
        output = AnswerFile(str(tmp_path / "out.jsonl"), asked, settings)
        output.set_model(model)
        for question in output.left():
            output.add(question, [Answer(f"{question.prompt}\n{sample}", "stop") for sample in range(2)])
        return (tmp_path / "out.jsonl").read_bytes()

    whole = run()
    assert len(whole.decode().splitlines()) == 4
    for size in range(0, len(whole) + 1, 7):
        written(tmp_path, "out.jsonl", whole[:size] + b"\0" * (size % 2))
        assert run() == whole
    for changes, cause in [
        ({"settings": "other"}, "another prompt, document or setting"),
        ({"model": "other"}, "another model"),
        ({"asked": questions[:1]}, "line 3 .* not asked"),
    ]:
        with refused(naming=cause):
            run(**changes)
    written(tmp_path, "out.jsonl", "my notes")
    with refused(naming="line 1 .* is no answer"):
        run()
    assert (tmp_path / "out.jsonl").read_text() == "my notes"
