import pytest
from benchmarks import models


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--only llama --max-autotune", "--max-autotune does not go with --only"),
        ("--batch 8 --out rows.jsonl", "--out does not go with --only"),
        ("--tokens 16 --layers 2", "--layers does not go with --only"),
        ("bert --batch 8", "do not apply to a model that is named"),
        ("--only bert", "--only takes host, llama, resnet, not bert"),
        ("gpt", "there is no model gpt"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(words, cause, capsys):
    with pytest.raises(SystemExit):
        models.main(words.split())
    assert cause in capsys.readouterr().err
