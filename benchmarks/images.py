"""Answers about images: the time to the first token, and tokens a step, beside transformers. See docs/images.md."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from transformers_peer import Clock

from sdjax import LLM, SamplingParams

_BLIND_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NOTICE = "The library closes at six on Friday.\nReturn all books to the front desk.\nLate fees are two dollars a day."


class Answer(NamedTuple):
    first_token_seconds: float
    later_seconds: float
    tokens: list[int]
    steps: int  # These came after the first token.


Contender = Callable[[Image.Image, str], Answer]


def questions() -> list[tuple[Image.Image, str]]:
    """Draws a scene, a chart and a notice, and returns each with a question."""
    scene, chart, notice = (Image.new("RGB", (640, 480), "white") for _ in range(3))
    font = ImageFont.load_default(30)
    draw = ImageDraw.Draw(scene)
    draw.rectangle((0, 360, 640, 480), fill="green")
    draw.ellipse((480, 40, 590, 150), fill="gold")
    draw.rectangle((140, 220, 340, 380), fill="firebrick")
    draw.polygon([(120, 220), (240, 110), (360, 220)], fill="black")
    draw = ImageDraw.Draw(chart)
    for index, (label, height) in enumerate({"May": 120, "June": 260, "July": 340, "August": 200}.items()):
        draw.rectangle((60 + 140 * index, 420 - height, 160 + 140 * index, 420), fill="steelblue")
        draw.text((60 + 140 * index, 430), label, fill="black", font=font)
    draw.text((200, 20), "Visitors by month", fill="black", font=font)
    ImageDraw.Draw(notice).text((40, 160), _NOTICE, fill="black", font=font, spacing=20)
    return [(scene, "Describe this image."), (chart, "Describe this chart."), (notice, "Write out all of the text.")]


def with_sdjax(args: argparse.Namespace, speculative_config: Any) -> Contender:
    sizes: dict[str, Any] = {"max_num_seqs": 1, "max_model_len": 2048}
    llm = LLM(args.model, speculative_config=speculative_config, mm_processor_kwargs=_settings(args), **sizes)
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens)

    def answer(image: Image.Image, question: str) -> Answer:
        programs = llm.llm_engine.finish_compiling()
        llm.reset_prefix_cache()
        llm.reset_draft_history()
        # A new salt keeps the processed image from being reused.
        prompt = {"prompt": _text(question), "multi_modal_data": {"image": image}, "cache_salt": str(time.time())}
        times, tokens = [time.perf_counter()], []
        for chunk in llm.stream(prompt, params):
            times.append(time.perf_counter())
            tokens += chunk.outputs[0].token_ids
        if llm.llm_engine.finish_compiling() > programs:  # Compiling has slowed this run.
            return answer(image, question)
        return Answer(times[1] - times[0], times[-1] - times[1], tokens, len(times) - 2)

    return answer


def with_transformers(args: argparse.Namespace, dtype: torch.dtype) -> Contender:
    model = transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype=dtype).eval()
    model = model.to("cuda" if torch.cuda.is_available() else "cpu")
    processor = transformers.AutoProcessor.from_pretrained(args.model)

    def answer(image: Image.Image, question: str) -> Answer:
        start, clock = time.perf_counter(), Clock()
        inputs = processor(text=[_text(question)], images=[[image]], return_tensors="pt", **_settings(args))
        inputs = inputs.to(model.device, dtype)
        output = model.generate(**inputs, streamer=clock, max_new_tokens=args.max_tokens, do_sample=False)
        tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
        return Answer(clock.times[1] - start, clock.times[-1] - clock.times[1], tokens, len(clock.times) - 2)

    return answer


def _text(question: str) -> str:
    return f"<|im_start|>User:<image>{question}<end_of_utterance>\nAssistant:"


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    return {"size": {"longest_edge": args.longest_edge}} if args.longest_edge else {"do_image_splitting": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--longest-edge", type=int, default=0, help="cuts images into crops; by default each is one")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--turns", type=int, default=1)
    args = parser.parse_args()
    contenders = {
        "plain": with_sdjax(args, None),
        "auto": with_sdjax(args, "auto"),
        "a draft model that sees": with_sdjax(args, {"model": args.draft, "num_speculative_tokens": 3}),
        "a draft model that cannot": with_sdjax(args, {"model": _BLIND_DRAFT, "num_speculative_tokens": 3}),
        "auto with the draft model": with_sdjax(args, {"method": "auto", "model": args.draft}),
    }
    for dtype in (torch.bfloat16, torch.float32):
        contenders[f"transformers, {dtype}"] = with_transformers(args, dtype)

    answers: dict[str, list[Answer]] = {name: [] for name in contenders}
    for contender in contenders.values():
        contender(*questions()[0])
    for case in questions() * args.turns:
        for name, contender in contenders.items():
            answers[name].append(contender(*case))

    print(f"{'':30} {'first token':>12} {'tokens/s':>9} {'tokens/step':>12} {'whole answer':>13}  plain's text")
    for name, own in answers.items():
        later = sum(len(answer.tokens) - 1 for answer in own)
        first = statistics.median(answer.first_token_seconds for answer in own)
        speed = later / sum(answer.later_seconds for answer in own)
        per_step = later / sum(answer.steps for answer in own)
        whole = statistics.mean(answer.first_token_seconds + answer.later_seconds for answer in own)
        same = sum(one.tokens == plain.tokens for one, plain in zip(own, answers["plain"], strict=True))
        print(f"{name:30} {first:10.2f} s {speed:9.1f} {per_step:12.2f} {whole:11.2f} s  {same} of {len(own)}")


if __name__ == "__main__":
    main()
