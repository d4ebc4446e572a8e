"""The whole method in one loop, from prism-core and transformers alone.

    python examples/flat_loop.py [MODEL] [LEARNING_RATE]

It is written to be read and changed: there is no cache, and every branch recomputes the prompt.
"""

import sys

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import prism_core as prism

GROUP, NEW_TOKENS, GAMMA, STEPS = 16, 3, 0.05, 15

torch.manual_seed(0)
name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
learning_rate = float(sys.argv[2]) if sys.argv[2:] else 2e-5
model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
embed, prompt = model.get_input_embeddings(), tokenizer("I like", return_tensors="pt").input_ids.expand(GROUP, -1)

newline = tokenizer("\n", add_special_tokens=False).input_ids[-1]
positive, negative = (embed.weight[newline].detach().repeat(count, 1).requires_grad_() for count in (2, 1))
optimizer = torch.optim.Adam([*model.parameters(), positive, negative], lr=learning_rate)
alpha = prism.mixture_alpha(torch.tensor([1.0, 1.0]), GAMMA)


def branch_logits(prefixes: Tensor, tokens: Tensor) -> Tensor:
    """Under each prefix [K,D], the logits that predict `tokens` [G,T] and the next one. -> [K,G,T + 1,V]."""
    rows = [torch.cat([embed(prompt), prefix.expand(GROUP, 1, -1), embed(tokens)], 1) for prefix in prefixes]
    return torch.stack([model(inputs_embeds=row).logits[:, prompt.shape[1] :] for row in rows])


@torch.no_grad()
def sample() -> tuple[Tensor, Tensor]:
    """A group from the mixture, and the mixture's log-probs of it. -> [G,T] twice."""
    tokens = prompt[:, :0]
    for _ in range(NEW_TOKENS):
        logits = prism.compose_logits(branch_logits(positive, tokens), branch_logits(negative, tokens)[0], alpha, GAMMA)
        tokens = torch.cat([tokens, torch.multinomial(logits[:, -1].softmax(-1), 1)], 1)
    return tokens, prism.token_logprobs(logits, tokens)


def loss(prefixes: Tensor, tokens: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
    logprobs = prism.token_logprobs(branch_logits(prefixes, tokens[:, :-1]), tokens.expand(len(prefixes), -1, -1))
    return prism.branch_loss(logprobs, old_logprobs, advantages).mean()


for step in range(1, STEPS + 1):
    tokens, old_logprobs = sample()
    texts = tokenizer.batch_decode(tokens)
    rewards = torch.tensor([[[sum(map(str.isalpha, text)), text.count("e")] for text in texts]])  # [1,G,N]
    scores = prism.group_advantages(rewards)

    optimizer.zero_grad()
    loss(positive, tokens, old_logprobs, prism.positive_advantages(scores)[0].T).backward()
    loss(negative, tokens, old_logprobs, prism.negative_advantages(scores)).backward(
        inputs=[negative]
    )  # its prefix only
    optimizer.step()
    print(f"step {step}: letters {rewards[..., 0].float().mean():.2f}, e's {rewards[..., 1].float().mean():.2f}")
