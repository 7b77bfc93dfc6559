"""Fine-tunes a chat model on packed conversations, with the loss on its replies only.

python examples/fine_tune_chat.py chats.jsonl FOLDER [--model NAME]

Each line is like {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", ...}]}.
It needs PyTorch, transformers and Accelerate. Run it again to go on from the last checkpoint. For
several ranks, start it with torchrun.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import feedline as fl
from feedline.integrations.transformers import Trainer


def tokenise(tokenizer: Any, chat: dict[str, Any]) -> dict[str, list[int]]:
    """A reply is the text that the chat template adds for it, after the prompt that asks for it."""
    messages = chat["messages"]
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False)
    text, replies = render(messages), []
    for number, message in enumerate(messages):
        if number and message["role"] == "assistant":
            prompt = render(messages[:number], add_generation_prompt=True)
            answered = render(messages[: number + 1])
            if not (answered.startswith(prompt) and text.startswith(answered)):
                raise ValueError("this template rewrites earlier turns, so its replies are unknown")
            replies.append(range(len(prompt), len(answered)))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    labels = [
        token if any(start in reply for reply in replies) else -100
        for token, (start, _) in zip(encoded["input_ids"], encoded["offset_mapping"])
    ]
    return {"input_ids": encoded["input_ids"], "labels": labels}


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a chat model on packed conversations.")
    parser.add_argument("chats", help="a JSON Lines file, or a folder of them")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--epochs", type=int, default=1)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    chats = fl.read(arguments.chats, columns=["messages"]).map(
        functools.partial(tokenise, tokenizer)
    )
    # The key stands for the code and the data: raise the version when you edit either.
    key = f"{arguments.chats}, {arguments.model}, version 1"
    chats = chats.cache(arguments.folder / "chats.cache", key=key, workers="auto")
    replies = tokenizer.decode([token for token in chats[0]["labels"] if token != -100])
    print("The first chat is trained on:", json.dumps(replies))
    train, test = (
        part.pack(arguments.length, strategy="fit", too_long="truncate")
        for part in chats.random_split([0.9, 0.1])
    )

    args = TrainingArguments(
        arguments.folder,
        num_train_epochs=arguments.epochs,
        per_device_train_batch_size=arguments.batch_size,
        per_device_eval_batch_size=arguments.batch_size,
        learning_rate=arguments.learning_rate,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
    )
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    trainer = Trainer(model, args, train_dataset=train, processing_class=tokenizer)
    truncated = trainer.get_train_dataloader().stats().truncated
    print(f"{len(train)} packed rows to train on, with {truncated} chats truncated")
    print(f"held-out loss {trainer.evaluate(test)['eval_loss']:.3f} before")
    trainer.train(resume_from_checkpoint=any(arguments.folder.glob("checkpoint-*")))
    print(f"held-out loss {trainer.evaluate(test)['eval_loss']:.3f} after")


if __name__ == "__main__":
    main()
