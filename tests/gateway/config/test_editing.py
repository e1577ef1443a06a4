import pytest

from gateway.config import load_config
from gateway.config.editing import add_candidate
from gateway.errors import UsageError

HEAD = "# Ours é\nversion: 1\nengines: [{name: a, url: '${URL:-http://127.0.0.1:1}'}]\n"
NEW = {"method": "eagle3", "model": "/it's: ${here} #", "lengths": [3]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "others"),
    [
        (HEAD, 0),
        (f"---\n{HEAD}tuning:\n", 0),
        (f"{HEAD}tuning: {{}}  # later\n", 0),
        (f"{HEAD}tuning:\n  # when\n  mode: off\n".replace("\n", "\r\n"), 0),
        (f"{HEAD}tuning:\n  candidates:\n  mode: off\n", 0),
        (f"{HEAD}tuning: {{candidates: [ngram]}}\n", 1),
        (f"{HEAD}tuning:\n  candidates:\n    - ngram  # cheap\n", 1),
        (f"{HEAD}tuning:\n  candidates:\n  - method: ngram\n    lengths: [2]\n", 1),
        ('{\n\t"version": 1, "engines": [{"name": "a", "url": "http://127.0.0.1:1"}]}', 0),
    ],
)
def test_a_candidate_is_added_once_and_the_rest_stays(tmp_path, text, others, encoding):
    (file := tmp_path / "real.yaml").write_bytes(text.encode(encoding))
    file.chmod(0o600)
    (path := tmp_path / "policy.yaml").symlink_to(file)
    for _ in range(2):
        add_candidate(path, NEW)
    candidates = load_config(path).tuning.candidates
    assert (candidates[0].model, len(candidates)) == (NEW["model"], 1 + others)
    letters = iter(file.read_bytes().decode(encoding))
    assert all(each in letters for each in text.replace("{}", ""))
    assert path.is_symlink() and file.stat().st_mode & 0o777 == 0o600


def test_a_file_that_cannot_be_edited_safely_is_left_alone(tmp_path):
    text = f"{HEAD}tuning:\n  candidates: ngram\n"
    (path := tmp_path / "policy.yaml").write_text(text, "utf-8")
    with pytest.raises(UsageError, match="paste the lines above"):
        add_candidate(path, NEW)
    assert path.read_text("utf-8") == text
