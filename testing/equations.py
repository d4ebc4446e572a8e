"""The paper's Equations 12 to 17 written out plainly in float32, and the trainer's first step to compare with them."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from prism_infer import Policy
from runs import even, low, trainer

RATE, GAMMA, EPSILON, OFFSET = 0.2, 0.05, 0.02, 0.5  # so narrow a clip that the second mini batch reaches it
# SGD without clipping is the rule of Equations 16 and 17. Four prompts make two mini batches.
PAPER = {
    "max_steps": 1,
    "prompts_per_step": 4,
    "num_generations": 4,
    "mini_batch_size": 8,
    "insert_prefix": True,
    "prefix_learning_rate": None,
    "learning_rate": RATE,
    "epsilon": EPSILON,
    "lora_rank": 4,
    "optim": "sgd",
    "max_grad_norm": 0,
}


def shaped_advantages(completions):
    rewards = torch.tensor([low(completions), even(completions)])  # [N,G]
    success = torch.sigmoid((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4))
    return success - OFFSET, OFFSET - success.prod(0) ** (1 / 2)


def logits(model, prompt, prefix, completion):
    """Equation 15: the model reads the query, then the prefix, then the reply."""
    embed = model.get_input_embeddings()
    inputs = torch.cat([embed(torch.tensor(prompt)), prefix[None], embed(torch.tensor(completion))])
    return model(inputs_embeds=inputs[None]).logits[0, len(prompt) : -1]


def logprobs(z, completion):
    return z.log_softmax(-1)[range(len(completion)), completion]


def surrogate(new, old, advantage):
    """Equations 12 and 13, summed over a reply's tokens."""
    ratio = (new - old).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - EPSILON, 1 + EPSILON) * advantage).sum()


def paper_step(model, newline, groups):
    """Returns the prefixes after one step on `groups`, and the share of ratios outside the clip. It changes `model`."""
    start = model.get_input_embeddings()(torch.tensor(newline)).detach()
    *positive, negative = prefixes = [start.clone().requires_grad_() for _ in range(3)]
    theta, old, outside = [weight for weight in model.parameters() if weight.requires_grad], {}, []
    with torch.no_grad():
        for b, (prompt, completions) in enumerate(groups):
            for i, completion in enumerate(completions):
                z = [logits(model, prompt, prefix, completion) for prefix in prefixes]
                old[b, i] = logprobs((1 + GAMMA) / 2 * (z[0] + z[1]) - GAMMA * z[2], completion)  # Equation 14
    for mini_batch in ([0, 2], [1, 3]):
        positive_loss = negative_loss = 0
        tokens = sum(len(completion) for b in mini_batch for completion in groups[b][1])
        for b in mini_batch:
            prompt, completions = groups[b]
            own, failure = shaped_advantages(completions)
            for i, completion in enumerate(completions):
                new = [logprobs(logits(model, prompt, prefix, completion), completion) for prefix in prefixes]
                positive_loss += sum(surrogate(new[k], old[b, i], own[k, i]) for k in range(2)) / tokens
                negative_loss += surrogate(new[2], old[b, i], failure[i]) / tokens
                outside += (((new[0] - old[b, i]).exp() - 1).abs() > EPSILON).tolist()
        gradients = torch.autograd.grad(positive_loss, [*theta, *positive])  # Equation 16
        gradients += torch.autograd.grad(negative_loss, negative)  # Equation 17
        with torch.no_grad():
            for weight, gradient in zip([*theta, *prefixes], gradients, strict=True):
                weight -= RATE * gradient
    return torch.stack(prefixes).detach(), sum(outside) / len(outside)


def flat(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def errors_against_the_paper(model_folder, folder, **settings):
    """Run `Trainer` for a step. Returns the relative errors of its change to the backbone and to each prefix."""
    sampled = []

    def recording(prompts, completion_ids, **_):
        sampled.extend(zip(prompts, completion_ids, strict=True))
        return low(completion_ids)

    run = trainer(model_folder, folder, {"low": recording, "even": even}, **PAPER | settings)
    trained = Policy.from_pretrained(run.train(), dtype="float32")
    sampled = [pair for part in run.cluster.gather(sampled) for pair in part]
    groups = [
        (
            run.tokenizer.apply_chat_template(
                [{"role": "user", "content": sampled[start][0]}], add_generation_prompt=True
            ),
            [ids for _, ids in sampled[start : start + 4]],
        )
        for start in range(0, 16, 4)
    ]
    groups = [(encoded["input_ids"], completions) for encoded, completions in groups]

    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32, attn_implementation="eager")
    (newline,), before = run.tokenizer("\n", add_special_tokens=False)["input_ids"], copy.deepcopy(model)
    torch.manual_seed(run.config.seed)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    prefixes, outside = paper_step(model.eval(), newline, groups)
    assert outside > 0, "no ratio reached the clip, so stale old log-probs would go unnoticed"
    model = model.merge_and_unload()

    start = before.get_input_embeddings()(torch.tensor(newline)).detach()
    ours = start + trained.scaled_offsets[:, 0]
    parts = [(flat(before), flat(trained.model), flat(model)), *zip([start] * 3, ours, prefixes, strict=True)]
    return [((got - wanted).norm() / (wanted - first).norm()).item() for first, got, wanted in parts]
