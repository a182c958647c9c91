"""python examples/lora.py TEXT OUT [STEPS]: fine-tune distilgpt2 with LoRA on 4 nodes, under three methods."""

import sys
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, set_seed

import pcode

text, out, steps = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else 30
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
paragraphs = [each for each in text.read_text(encoding="utf-8").split("\n\n") if len(each.split()) > 1]
samples = [tokenizer(each, truncation=True, max_length=48) for each in paragraphs]

set_seed(0)
lora = LoraConfig(r=4, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), lora).train()
held = len(samples) // 10
pad = DataCollatorForLanguageModeling(tokenizer, mlm=False)
problem = pcode.Problem(model, None, train=samples[:-held], test=samples[-held:], collate_fn=pad)

flags = {"n_nodes": 4, "partition_data": "random", "batch_size": 2, "local_optimizer": "adam", "lr": 3e-3}
flags |= {"weight_decay": 0, "stop_criteria": "iteration", "num_iterations": steps}
flags |= {"eval_n_points": 3, "eval_subset": 32, "eval_worst": False, "eval_grad": False}
methods = {
    "all-reduce": {"optimizer": "all_reduce"},
    "DiLoCo": {"optimizer": "diloco", "local_steps": 5, "outer_momentum": 0.5},
    "CHOCO": {"optimizer": "CHOCO-SGD", "graph_topology": "ring", "comm_op": "compress_top_k", "compress_ratio": 0.9},
}
for name, own in methods.items():
    result = pcode.run(problem=problem, out=out / name, method=name, **flags, **own)
    print(name, result.metrics[["bits_transmitted", "test_ppl"]].iloc[-1].to_dict())
    result.model().save_pretrained(out / name / "adapter")
pcode.plots.save(pcode.plots.curves(pcode.load(out), "bits_transmitted", "test_ppl"), out / "perplexity.png")
