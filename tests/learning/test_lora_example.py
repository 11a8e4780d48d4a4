import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/lora_shakespeare.py"


@pytest.mark.slow
def test_the_adapters_learn_and_nothing_else_is_sent(need, tmp_path, capsys):
    transformers = need("transformers")
    need("torch").manual_seed(0)
    sizes = {"vocab_size": 8, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    vocabulary = {token: i for i, token in enumerate(["<|endoftext|>", *"abcdefg"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path)
    table = tmp_path / "lines.csv"
    table.write_text("speaker,snippets\n" + "".join(f"s{i},{'aab' * 100}\n" for i in range(5)))

    main = runpy.run_path(str(EXAMPLE))["main"]
    before, after = main([str(table), "--model", str(tmp_path), "--clients", "2"])

    assert after < before - 0.02
    assert f"uploads {2 * 4 * (16 + 48) * 4:,} bytes" in capsys.readouterr().out
