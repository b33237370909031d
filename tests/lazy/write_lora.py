"""Write DistilGPT-2, a LoRA adapter for it, and peft's merge of the two. It needs PyTorch."""

import sys
from pathlib import Path

import peft
import torch
import transformers

folder = Path(sys.argv[1])
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model.save_pretrained(folder / "base")
config = peft.LoraConfig(
    r=8,
    lora_alpha=12,
    target_modules=["c_attn", "c_fc", "attn.c_proj"],
    fan_in_fan_out=True,
    init_lora_weights=False,  # Both factors are then random, where one would be zero.
)
tuned = peft.get_peft_model(model, config)
tuned.save_pretrained(folder / "adapter", save_embedding_layers=False)
tuned.merge_and_unload().save_pretrained(folder / "merged")
