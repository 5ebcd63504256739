import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_pypto._tools.replies.stops import Stops
from torch_pypto._tools.replies.stream import Stream


@settings(database=None, deadline=None, derandomize=True)
@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_a_text_ends_at_the_same_place_however_it_is_cut(pieces, stop):
    stops, whole = Stops([stop]), "".join(pieces)
    assert "".join(map(stops.feed, pieces)) + stops.flush() == whole.partition(stop)[0]
    assert stops.found == (stop in whole)


def test_a_character_of_several_tokens_is_printed_whole(capsys):
    letters = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    ids, stream = (
        torch.tensor([tokenizer.encode("é 天空。rest")]),
        Stream(tokenizer, 0, ["。"], True),
    )
    with stream.running():
        ends = [stream(ids[:, :count], None).item() for count in range(1, 13)]
    assert (capsys.readouterr().out, ends) == ("é 天空\n", [False] * 11 + [True])
