import torch

from prism_infer.model.attention import Scoring
from prism_infer.model.packed_attention import Attention
from prism_infer.model.packing import Group, pack


def test_the_worked_example():
    a, b, c, d, e, f, g, h, i, j = range(10, 20)
    packing = pack([Group([a, b, c, d, e], [[f, g, h], [i, j]])], 2, torch.device("cpu"))
    assert (packing.stem_count, packing.tail_count) == (3, 5)
    assert packing.ids.tolist() == [a, b, c, d, e, f, g, i]
    assert packing.positions.tolist() == [0, 1, 2, 3, 4, 5, 6, 5]
    assert packing.slots.tolist() == [2, 2, 2, 0, 1, 2, 2, 2]
    assert packing.readout.tolist() == [1, 2, 3, 1, 4]
    attention = Attention(packing, Scoring(1.0), of_stems=False)
    (block,) = attention._blocks
    seen = [packing.ids[block.keys[0][visible]].tolist() for visible in attention.visible(block)[0, 0]]
    assert seen == [[a, b, c, d], [a, b, c, d, e], [a, b, c, d, e, f], [a, b, c, d, e, f, g], [a, b, c, d, e, i]]


def test_a_prompt_shorter_than_the_prefix_takes_the_last_offsets():
    packing = pack([Group([7, 8], [[9]])], 3, torch.device("cpu"))
    assert (packing.stem_count, packing.slots.tolist()) == (0, [1, 2])
