"""tokens.py LLAMA_TOKENIZE TEXT_FILE COMMAND

train                    writes two vocabularies of 640 tokens: model/tokenizer.model and pairs.json
compare FILE=FOLDER...   holds the tokenizer in each folder against llama.cpp's of that GGUF file
"""

import json
import subprocess
import sys
from pathlib import Path

program, text_file, command, *pairs = sys.argv[1:]
AWKWARD = (
    "  It's 1234567 o'clock, I'LL say:\n\n\n\tnaïve Éclair 你好 🙂 a+b=$c|d   \r\n"
    "<s> after</s>right<think> HTTPServer ١٢٣ path/to/\n        x  "
)
text = Path(text_file).read_text()[:6000] + AWKWARD


def train() -> None:
    import sentencepiece
    import tokenizers

    lines = Path(text_file).read_text().splitlines() + [AWKWARD] * 20
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_prefix="model/tokenizer",
        vocab_size=640,
        model_type="bpe",
        byte_fallback=True,
        character_coverage=0.99,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
    )
    # Its merges cross the borders of words, so a wrong cut shows in the tokens.
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=640,
        special_tokens=["<think>", "<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=6,
    )
    tokenizer.train_from_iterator(lines, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    keys = {
        "tokens": sorted(model["vocab"], key=model["vocab"].get),
        "merges": [" ".join(merge) for merge in model["merges"]],
        "token_type": [4, 3, 3] + [1] * 637,
        "bos_token_id": 1,
    }
    Path("pairs.json").write_text(json.dumps(keys))


def compare(file: str, folder: str) -> None:
    import transformers

    Path("prompt.txt").write_bytes(text.encode())
    arguments = [program, "-m", file, "-f", "prompt.txt", "--ids", "--no-escape", "--log-disable"]
    theirs = json.loads(subprocess.run(arguments, check=True, capture_output=True).stdout)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ours = tokenizer(text)["input_ids"]
    at = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), -1)
    assert ours == theirs, (file, [tokenizer.convert_ids_to_tokens(ids[at:][:5]) for ids in (ours, theirs)])
    assert tokenizer.decode(tokenizer(text[:6000])["input_ids"], skip_special_tokens=True) == text[:6000]
    print(f"{file}: the same tokens")


if command == "train":
    train()
for pair in pairs:
    compare(*pair.split("="))
