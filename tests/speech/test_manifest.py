import pytest

from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.speech.manifest import read_manifest

CLEAN = 'audio,text\nsub/a.wav,"oui, café"\nb.flac,two\n'
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").replace("/", "\\"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\naudio;text\nsub/a.wav;oui, café\nb.flac;two",
    "tabs": "audio\ttext\nsub/a.wav\toui, café\nb.flac\ttwo\n",
    "quoted tabs": '"audio"\t"text"\n"sub/a.wav"\t"oui, café"\n"b.flac"\t"two"\n',
    "header": 'TEXT,"Audio"\n"oui, café",sub/a.wav\ntwo,b.flac\n',
    "extra columns": ',audio,who,text,\n0,sub/a.wav,x,"oui, café",\n1,b.flac,,two,,\n',
    "blank rows": '\naudio,text\n,\nsub/a.wav,"oui, café"\n  \n\nb.flac,two\n,\n',
    "title": 'My "audio; and text\nmade today,,\n\n' + CLEAN,
    "spaces": ' audio , text \n sub/a.wav , "oui,  café" \n b.flac\xa0, two\t\n',
    "combining accent": CLEAN.replace("é", "e\u0301"),
    "line break in a cell": CLEAN.replace(", ", ",\n"),
}


def read(folder, content):
    (folder / "m.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_manifest(folder / "m.csv")


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(tmp_path, form):
    rows = [(row.audio, row.text) for row in read(tmp_path, SAVED[form])]
    assert rows == [(tmp_path / "sub/a.wav", "oui, café"), (tmp_path / "b.flac", "two")]


def test_quotes_between_tabs_are_text(tmp_path):
    texts = ['"Stop," he said', '"open', 'shut"']
    rows = read(tmp_path, "audio\ttext\n" + "".join(f"a.wav\t{text}\n" for text in texts))
    assert [row.text for row in rows] == texts


def test_origins_count_every_line_and_text_may_be_empty(tmp_path):
    rows = read(tmp_path, 'title\naudio,text\n\na.wav,"x\ny"\nb.wav,\n')
    assert [(row.origin.rpartition(", ")[2], row.text) for row in rows] == [("line 4", "x y"), ("line 6", "")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("path,text\na.wav,x\n", "no header with the columns audio and text"),
        ("audio,text\n\n", "lists no recordings"),
        ("audio,text,Text\na.wav,x,y\n", "line 1: two columns are named text"),
        ("audio,text\na.wav,oui, café\n", "line 2: 3 cells under 2 columns"),
        ("audio,text\na.wav;x\n", "line 2: the row has no text cell"),
        ("audio,text\n,x\n", "line 2: the audio cell is empty"),
        ('audio,text\na.wav,"x\nb.wav,y\n', "line 2: a quote is left open"),
        ('audio,text\na.wav,"x\nb.sph,y"\n', "line 2: a quote is left open"),
        ('text,audio\n"x,a.wav\ny",b.wav\n', "line 2: a quote is left open"),
        ('audio,text\na.wav,"Stop" he said\n', "line 2: not valid CSV"),
        ('audio,text\na.wav,"x\n', "line 2: not valid CSV"),
        ('audio\ttext\na.wav\t"say ""no"""\n', "line 2: a cell has doubled quotes"),
        pytest.param(
            'audio,text\na.wav,"x\n' + "b.wav,y\n" * 20000, "line 2: not valid CSV", id="long quote"
        ),
        ("audio,text\nsox a.wav -t wav - |,x\n", "line 2: .* is a shell pipe"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_mistakes_name_their_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=f"m.csv.*{message}"):
        read(tmp_path, content)
