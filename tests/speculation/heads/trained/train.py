"""Trains the tiny Qwen3.5 target and the three heads in this folder, and writes what the heads' own code accepts.

A text starts with one of four keys. Each later token is looked up in a random table, by the key, the last token and the
class of the one before. No stretch repeats, so lookup has nothing to copy, and a head never gets the key as a token, so
it needs the target's hidden states. The heads stop training while they still make mistakes.

Run it with tests/ on PYTHONPATH, in an environment that has speculators 0.9.0 and dflash 0.1.0.
"""

import json
from pathlib import Path

import torch
from dflash.model import DFlashDraftModel, extract_context_feature
from safetensors.torch import load_file, save_file
from speculators import Eagle3DraftModel, MTPDraftModel, MTPSpeculatorConfig, SpeculatorsConfig, VerifierConfig
from speculators.convert.mtp.converter import MTP_EXACT_REMAP, MTP_PREFIX_REMAP
from speculators.proposals.greedy import GreedyTokenProposalConfig
from support.family_configs import FULL, LINEAR, family_config
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, Qwen3Config

FOLDER = Path(__file__).parent
NUM_KEYS, NUM_CLASSES, NUM_SYMBOLS = 4, 4, 48
PROMPT_TOKENS, NEW_TOKENS, DEPTH = 4, 33, 3
LENGTH = PROMPT_TOKENS + NEW_TOKENS + DEPTH
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}

torch.manual_seed(0)
# This is [key, last token's class, class before, last token's rank in its class]. Being one to one, it has long cycles.
TABLE = torch.rand(NUM_KEYS, NUM_CLASSES, NUM_SYMBOLS).argsort().view(NUM_KEYS, NUM_CLASSES, NUM_CLASSES, -1)


def sample(count):
    keys, symbols = torch.randint(NUM_KEYS, (count,)), list(torch.randint(NUM_SYMBOLS, (2, count)))
    while len(symbols) < LENGTH - 1:
        before, last = symbols[-2:]
        symbols.append(TABLE[keys, last % NUM_CLASSES, before % NUM_CLASSES, last // NUM_CLASSES])
    return 1 + torch.stack([NUM_SYMBOLS + keys, *symbols], 1)


def train(model, loss_of, num_steps, rate=6e-3):
    """Afterwards the weights are those that fp16 holds."""
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, num_steps, pct_start=0.1, cycle_momentum=False)
    for step in range(1, num_steps + 1):
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(type(model).__name__, step, round(loss.item(), 3), flush=True)
    for each in model.eval().requires_grad_(False).parameters():
        each.copy_(each.half())


def chain_loss(logits, texts):
    """`logits[d][:, i]` guesses token i + 2 + d, when the target has processed token i."""
    last = LENGTH - DEPTH - 1
    pairs = [(each[:, 1:last], texts[:, 3 + depth : last + 2 + depth]) for depth, each in enumerate(logits)]
    return sum(cross_entropy(guesses.transpose(1, 2), tokens) for guesses, tokens in pairs) / DEPTH


def train_target():
    delta = {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    config = family_config("qwen3_5_text", **SIZES | delta, layer_types=[FULL, LINEAR, FULL, FULL])
    config["rope_parameters"] = config["rope_parameters"] | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    config |= {"mtp_num_hidden_layers": 1, "initializer_range": 0.08}
    del config["full_attention_interval"]
    target = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))

    def loss():
        texts = sample(12)
        return cross_entropy(target(texts, use_cache=False).logits[:, 2:-1].transpose(1, 2), texts[:, 3:])

    train(target, loss, 700)
    (FOLDER / "target").mkdir(exist_ok=True)
    (FOLDER / "target/config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file({name: each.half() for name, each in target.state_dict().items()}, FOLDER / "target/model.safetensors")


class Mtp:
    def __init__(self, target):
        settings = SpeculatorsConfig(
            algorithm="mtp",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DEPTH)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path=None, architectures=[]),
        )
        self.model = MTPDraftModel(
            MTPSpeculatorConfig(transformer_layer_config=target.config, speculators_config=settings)
        )
        self.model.embed_tokens, self.model.lm_head = target.model.embed_tokens, target.lm_head

    def logits(self, texts, hidden):
        return self.model(texts, hidden[-1])[0]

    def guesses(self, texts, hidden, row):
        """The trainer gives each depth keys of its own. In decoding, the guesses join the text's keys."""
        states, guesses = hidden[-1][:, : row + 1], []
        for end in range(row + 1, row + 1 + DEPTH):
            rope = self.model.rotary_emb(states, torch.arange(end).expand(3, 1, -1))
            embedded = self.model.embed_tokens(texts[:, 1 : end + 1])
            output = self.model.mtp_layers[0](states, embedded, position_embeddings=rope)[:, -1:]
            states = torch.cat([states, output], 1)
            guesses.append(self.model.lm_head(output).argmax().item())
        return guesses

    def save(self):
        tensors = load_file(FOLDER / "target/model.safetensors")
        renames = [*MTP_EXACT_REMAP.items(), *MTP_PREFIX_REMAP]
        for name, each in self.model.mtp_layers.state_dict(prefix="mtp_layers.").items():
            tensors[next(name.replace(new, old) for old, new in renames if name.startswith(new))] = each.half()
        save_file(tensors, FOLDER / "target/model.safetensors", {"format": "pt"})


class SeparateHead:
    def guesses(self, texts, hidden, row):
        """Up to its first miss, a greedy chain has the same inputs as a chain that is fed the right tokens."""
        return [each[0, row].argmax().item() for each in self.logits(texts, hidden)]

    def save(self):
        folder = FOLDER / type(self).__name__.lower()
        self.model.half().save_pretrained(folder)
        (folder / "config.py").unlink(missing_ok=True)  # speculators puts a copy of its own code there.


class Eagle3(SeparateHead):
    def __init__(self, target):
        self.model = Eagle3DraftModel.from_training_args(
            LlamaConfig(**SIZES, num_hidden_layers=1, initializer_range=0.08),
            verifier_name_or_path=str(FOLDER / "target"),
            target_layer_ids=[1, 2, 3],
            draft_vocab_size=SIZES["vocab_size"],
            norm_before_residual=True,
            ttt_steps=DEPTH,
            draft_attn_impl="eager",
        )
        self.model.config.speculators_config.verifier.name_or_path = "tiny/target"

    def logits(self, texts, hidden):
        taps, logits = torch.cat([hidden[tap] for tap in self.model.target_layer_ids], -1), []
        with self.model.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output)):
            documents = torch.arange(len(texts)).repeat_interleave(LENGTH - 1)  # It takes a batch as one long row.
            self.model(taps[:, :-1].flatten(0, 1)[None], texts[:, 1:].reshape(1, -1), documents[None], ttt_steps=DEPTH)
        return [each.view(len(texts), LENGTH - 1, -1) for each in logits]


class DFlash(SeparateHead):
    def __init__(self, target):
        block = {"block_size": DEPTH + 1, "dflash_config": {"mask_token_id": 63, "target_layer_ids": [0, 2]}}
        config = Qwen3Config(**SIZES | block, num_hidden_layers=2, num_target_layers=4, initializer_range=0.08)
        self.model, self.target = DFlashDraftModel(config), target

    def logits(self, texts, hidden):
        """There is a block for every anchor. It sees itself and the context before its anchor."""
        blocks = torch.full((len(texts), LENGTH - 1, DEPTH + 1), self.model.mask_token_id)
        blocks[:, :, 0] = texts[:, 1:]
        anchors = torch.arange(1, LENGTH).repeat_interleave(DEPTH + 1)
        positions = torch.cat([torch.arange(LENGTH), anchors + torch.arange(DEPTH + 1).repeat(LENGTH - 1)])
        output = self.model(
            position_ids=positions[None],
            attention_mask=torch.cat([torch.arange(LENGTH) < anchors[:, None], anchors == anchors[:, None]], 1),
            noise_embedding=self.target.model.embed_tokens(blocks.flatten(1)),
            target_hidden=extract_context_feature(hidden, self.model.target_layer_ids),
        )
        return self.model.compute_logits(output, self.target.lm_head).view(*blocks.shape, -1).unbind(2)[1:]


def num_calls(head, target, text):
    """Count the target's calls after the first token, with a chain of DEPTH guesses in each."""
    hidden, length, count = target(text[None], output_hidden_states=True).hidden_states, PROMPT_TOKENS + 1, 0
    while length < PROMPT_TOKENS + NEW_TOKENS:
        are_right = torch.tensor(head.guesses(text[None], hidden, length - 2)) == text[length : length + DEPTH]
        length, count = length + 1 + are_right.cumprod(0).sum().item(), count + 1
    return count


def main():
    train_target()
    target = AutoModelForCausalLM.from_pretrained(FOLDER / "target", dtype=torch.float32).requires_grad_(False)
    torch.manual_seed(1)
    corpus = sample(512)
    states = torch.stack(target(corpus, output_hidden_states=True, use_cache=False).hidden_states)
    has_no_cycle = [len(text.unfold(0, 2, 1).unique(dim=0)) == LENGTH - 1 for text in corpus]
    prompts = corpus[has_no_cycle][:16, :PROMPT_TOKENS]
    texts = target.generate(prompts, do_sample=False, max_length=LENGTH)
    results = {"prompts": prompts.tolist(), "replies": texts[:, PROMPT_TOKENS:-DEPTH].tolist(), "tokens_per_call": {}}
    for kind, num_steps in {Mtp: 80, Eagle3: 160, DFlash: 240}.items():
        torch.manual_seed(2)
        head = kind(target)

        def loss(head=head):
            rows = torch.randint(len(corpus), (8,))
            return chain_loss(head.logits(corpus[rows], states[:, rows]), corpus[rows])

        train(head.model, loss, num_steps)
        calls = sum(num_calls(head, target, text) for text in texts)
        results["tokens_per_call"][kind.__name__.lower()] = round(len(texts) * (NEW_TOKENS - 1) / calls, 4)
        print(results["tokens_per_call"])
        head.save()
    (FOLDER / "expected.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
