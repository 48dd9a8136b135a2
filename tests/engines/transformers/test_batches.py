"""Padded batches, several replies and pipelines."""

import pytest
import torch
import transformers
from support import Observer
from zoo import build, some_tokens, tokenizer

import kvdelta
from kvdelta import Store, UsageError

pytestmark = pytest.mark.usefixtures("keeping_replies")
GREEDY = {"max_new_tokens": 6, "do_sample": False}
NAMES = ["llama", "gpt2", "qwen2", "llama4_text", "qwen3_5_text", "nemotron_h", "falcon_h1"]


def padded(prompts):
    longest = max(map(len, prompts))
    ids = torch.stack([torch.cat([torch.ones(longest - len(each), dtype=torch.int64), each]) for each in prompts])
    return {"input_ids": ids, "attention_mask": (ids != 1).long()}


def goes_on(model, store, tokens):
    """The tokens that a next turn reuses. Its answer shows that what was saved is right."""
    ids = torch.cat([tokens, some_tokens(3, 9)])
    result = kvdelta.generate(model, store, ids, **GREEDY)
    assert torch.equal(result.sequences, model.generate(ids[None], attention_mask=torch.ones_like(ids)[None], **GREEDY))
    return result.reused_tokens


@pytest.mark.parametrize("name", NAMES)
def test_each_sequence_of_a_padded_batch_has_its_own_hit(name):
    model, store = build(name), Store("memory://")
    prompts = [some_tokens(length, seed) for seed, length in enumerate((70, 25, 1), 1)]
    kvdelta.generate(model, store, prompts[1], max_new_tokens=1)
    # The second sequence ends early, and is fed padding while the others go on.
    end = int(model.generate(prompts[1][None], **GREEDY)[0, 27])
    options = {**padded(prompts), **GREEDY, "eos_token_id": end}
    result = kvdelta.generate(model, store, **options)
    assert torch.equal(result.sequences, model.generate(**options))
    assert [hit.reused_tokens for hit in result.hits] == [0, 24, 0] and result.reused_tokens == 24
    for prompt, row in zip(prompts, result.sequences.tolist(), strict=True):
        reply = row[70 : row.index(end, 70) + 1] if end in row[70:] else row[70:]
        assert goes_on(model, store, torch.tensor(prompt.tolist() + reply)) == len(prompt) + len(reply) - 1


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3_5_text"])
def test_several_replies_share_one_prefill_and_each_is_saved(name):
    model, store, batch = build(name), Store("memory://"), padded([some_tokens(50), some_tokens(30, 2)])
    options = {**batch, "do_sample": True, "num_return_sequences": 2, "max_new_tokens": 5, "min_new_tokens": 5}
    for reused in ([0] * 4, [49, 49, 29, 29]):
        torch.manual_seed(3)
        result = kvdelta.generate(model, store, **options)
        torch.manual_seed(3)
        assert torch.equal(result.sequences, model.generate(**options))
        assert [hit.reused_tokens for hit in result.hits] == reused
    assert [goes_on(model, store, row[row != 1]) for row in result.sequences] == [54, 54, 34, 34]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_ids": [[5, 6, 1], [5, 6, 7]], "attention_mask": [[1, 1, 0], [1, 1, 1]]}, "padding_side='left'"),
        ({"input_ids": [[1, 5, 6], [5, 6, 7]]}, "attention_mask"),
        ({"input_ids": [[5, 6], [5, 6, 7]]}, "differ in length"),
        ({"input_ids": [[5, 6], [5, 7]], "compressed": True}, "Pass each alone"),
        ({"input_ids": [5, 6], "checkpoints": [-1]}, "positions in the prompt"),
    ],
)
def test_a_batch_that_cannot_be_resumed_is_named(zoo, options, message):
    with pytest.raises(UsageError, match=message):
        kvdelta.generate(zoo.model(), Store("memory://"), **options)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_pipeline_resumes(name):
    model, store, tokens_run = build(name), Store("memory://"), []
    chat = [{"role": "user", "content": "The lighthouse keeper wrote down every ship that passed."}]
    expected = transformers.pipeline("text-generation", model, tokenizer=tokenizer())(chat, **GREEDY)
    pipe = transformers.pipeline("text-generation", kvdelta.with_store(model, store), tokenizer=tokenizer())
    assert pipe(chat, **GREEDY) == expected and "generate" not in vars(model)
    with model.get_input_embeddings().register_forward_pre_hook(
        Observer(lambda _, ids: tokens_run.append(ids[0].numel()))
    ):
        assert pipe(chat, **GREEDY) == expected
    # The first four tokens run again, to check the restored rows. A hybrid resumes before the reply's opening.
    ids = tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert sum(tokens_run) == 4 + 6 + (ids[::-1].index(1) - 1 if name == "lfm2" else 0)
