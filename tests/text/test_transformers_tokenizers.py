"""A tokenizer of transformers gives what a call of it gives."""

import pytest
import transformers
from odd_text import BYTE_LEVEL, MODELS, downloaded, fast_share, odd_texts
from test_exact import trained

import feedline as fl

pytestmark = pytest.mark.heavy


def compared(tokenizer, special=False):
    def own(text):
        return tokenizer(text, add_special_tokens=special)["input_ids"]

    return fast_share(tokenizer, odd_texts(300, tokenizer.all_special_tokens), own, special)


def wrapped(kind=transformers.PreTrainedTokenizerFast, **options):
    return kind(tokenizer_object=trained(), pad_token="<pad>", **options)


@pytest.mark.parametrize("name", MODELS)
def test_real_tokenizers(name):
    downloaded(name)
    share = compared(transformers.AutoTokenizer.from_pretrained(name), special=True)
    assert share > 0.6 if name in BYTE_LEVEL else share == 0


def test_an_earlier_call_that_padded_and_truncated_leaves_no_trace():
    tokenizer = wrapped()
    tokenizer("some text", padding="max_length", truncation=True, max_length=4)
    assert compared(tokenizer) > 0.6


def test_special_tokens_that_are_split_and_tokens_that_were_added():
    tokenizer = wrapped(split_special_tokens=True)
    tokenizer.add_tokens(["camel"])
    assert compared(tokenizer) > 0.4


def test_a_subclass_that_changes_the_text_is_called():
    class Anonymous(transformers.PreTrainedTokenizerFast):
        def __call__(self, text, **options):
            return super().__call__(text.replace("McDonald", "x"), **options)

    assert compared(wrapped(Anonymous)) == 0


@pytest.mark.filterwarnings("ignore:This sequence already has")
def test_a_python_tokenizer_is_code_of_the_users(tmp_path):
    tokenizer, texts = transformers.ByT5Tokenizer(), odd_texts(20)[:20]
    assert compared(tokenizer, special=True) == 0
    data = fl.tokenize(fl.arrays(text=texts), tokenizer)
    with fl.Loader(data, 20, collate=list, executor="process", workers=1) as loader:
        assert list(loader) == [list(data)]
    data.cache(tmp_path / "ids", key=1)
    with pytest.raises(ValueError, match="key="):
        data.cache(tmp_path / "ids")
