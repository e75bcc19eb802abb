"""POST /tokenize and /detokenize."""

from sdjax._utils.checks import check_int
from sdjax.serve.chat import turn_of
from sdjax.serve.errors import Refusal
from sdjax.serve.generation import Context
from sdjax.serve.protocol import MAX_TEXT, DetokenizeRequest, TokenizeRequest
from sdjax.serve.replies import Detokenized, Tokenized


def tokenize(body: bytes, context: Context) -> Tokenized:
    request = TokenizeRequest.parse(body, context.models)
    reader = context.inputs.reader
    is_chat = request.prompt is None
    if not is_chat and request.messages is not None:
        raise Refusal(400, "give prompt or messages, not both", "messages")
    text = turn_of(request, context).text if is_chat else request.prompt
    if not isinstance(text, str) or len(text) > MAX_TEXT:
        raise Refusal(400, f"prompt must be a string of at most {MAX_TEXT} characters", "prompt")
    adds_special = not is_chat if request.add_special_tokens is None else request.add_special_tokens
    tokens = reader.encode(text, "the prompt", adds_special)
    spelled = reader.tokenizer.convert_ids_to_tokens(tokens) if request.return_token_strs else None
    return Tokenized(count=len(tokens), max_model_len=reader.max_model_len, tokens=tokens, token_strs=spelled)


def detokenize(body: bytes, context: Context) -> Detokenized:
    tokens = DetokenizeRequest.parse(body, context.models).tokens
    reader = context.inputs.reader
    if not isinstance(tokens, list) or len(tokens) > MAX_TEXT:
        raise Refusal(400, f"tokens must be a list of at most {MAX_TEXT} token ids", "tokens")
    ids = [check_int("each of tokens", token, 0, reader.vocab_size - 1) for token in tokens]
    return Detokenized(prompt=reader.tokenizer.decode(ids, clean_up_tokenization_spaces=False))
