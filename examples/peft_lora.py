"""Trains peft's LoRA adapters over clients, and saves them for `PeftModel.from_pretrained`.

pip install ".[torch]" transformers peft
python examples/peft_lora.py adapter    # downloads distilgpt2
"""

import sys

import numpy as np
import peft
import torch
import transformers

import covey
from covey import learning

NAME, LENGTH = "distilbert/distilgpt2", 16
NOTES = {
    "north": "The patient was seen on the ward and is doing well. ",
    "south": "The patient was seen in the clinic and has a cough. ",
    "west": "The patient was seen at home and is sleeping badly. ",
}


def train(base, tokens, folder, rounds=3):
    """`tokens` has each client's text as numbers. Returns the run, and saves the adapter."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    module = peft.get_peft_model(base, config)
    rows = {name: np.int32(ids[: 8 * LENGTH]).reshape(8, LENGTH) for name, ids in tokens.items()}
    tables = {name: {"input_ids": ids, "labels": ids} for name, ids in rows.items()}
    clients = covey.data.FromTensorSlicesClientData(tables).preprocess(lambda ds: ds.batch(4))

    model = learning.from_torch(module, input_spec=clients.element_type)
    process = learning.build_fed_avg(model, lambda weights: torch.optim.AdamW(weights, lr=0.01))
    run = covey.program.train(process, clients, rounds=rounds)
    model.assign_weights(module, run.weights)
    module.save_pretrained(folder)
    return run


if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    texts = {name: tokenizer.encode(note * 20) for name, note in NOTES.items()}
    trained = train(transformers.AutoModelForCausalLM.from_pretrained(NAME), texts, sys.argv[1])
    print("Loss by round:", [round(each["train"]["loss"], 2) for each in trained.history])
