"""Mocks of vLLM 0.36 and SGLang 1.0, written from their source, which run a transformers model.

They have the behaviours that would corrupt a result: default sampling options that are not neutral, each server's
context limit, and SGLang's output log-probabilities, which follow the temperature.
"""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from werkzeug import Request, Response
from werkzeug.exceptions import BadRequest, HTTPException


class MockServer:
    """A WSGI application. `intercept` may return a response that replaces the server's."""

    def __init__(self, directory):
        self.model, self.tokenizer = (cls.from_pretrained(directory) for cls in (AutoModelForCausalLM, AutoTokenizer))
        self.max_model_len = self.model.config.max_position_embeddings
        self.model_cards = [{"id": "served", "owned_by": self.OWNER, "max_model_len": self.max_model_len}]
        self.intercept = lambda request: None
        self.logprobs_mode = "raw_logprobs"

    def __call__(self, environ, start_response):
        request = Request(environ)
        try:
            response = self.intercept(request) or Response(json.dumps(self.handle_request(request)))
        except HTTPException as error:
            response = error
        return response(environ, start_response)

    def handle_request(self, request):
        if request.path == "/v1/models":
            return {"object": "list", "data": self.model_cards}
        if request.path == "/detokenize":
            return {self.TEXT_KEY: self.tokenizer.decode(request.json["tokens"])}
        assert request.path == self.COMPLETION_PATH
        return self.complete_prompt(request.json)

    @torch.no_grad()
    def compute_logprobs(self, token_ids):
        logits = self.model(torch.tensor([token_ids])).logits[0]
        return logits if self.logprobs_mode == "raw_logits" else logits.log_softmax(-1)

    def sample_tokens(self, prompt, options, count, seed):
        """Return (token id, raw log-probabilities, processed log-probabilities) for each generated token."""
        options = {"temperature": 0.6, "top_k": 2, "top_p": 0.5, "min_p": 0.9, "repetition_penalty": 1.5} | options
        generator, token_ids, steps = torch.Generator().manual_seed(seed or 42), list(prompt), []
        for _ in range(count):
            with torch.no_grad():
                logits = self.model(torch.tensor([token_ids])).logits[0, -1]
            raw_logprobs, penalty = logits.log_softmax(-1), options["repetition_penalty"]
            logits[token_ids] = torch.where(logits > 0, logits / penalty, logits * penalty)[token_ids]
            for token_id, bias in (options.get("logit_bias") or {}).items():
                logits[int(token_id)] += max(-100, min(100, bias))
            logprobs = (logits / (options["temperature"] or 1)).log_softmax(-1)
            probs, order = logprobs.exp().sort(descending=True)
            probs[options["top_k"] if options["top_k"] > 0 else len(probs) :] = 0
            probs[
                (probs.cumsum(0) - probs > options["top_p"] * probs.sum()) | (probs < options["min_p"] * probs[0])
            ] = 0
            index = torch.multinomial(probs, 1, generator=generator) if options["temperature"] else 0
            token_ids.append(order[index].item())
            steps.append((token_ids[-1], raw_logprobs, logprobs))
            if token_ids[-1] in [self.tokenizer.eos_token_id, *options.get("stop_token_ids", [])]:
                break
        return steps


class MockVllm(MockServer):
    OWNER, TEXT_KEY, COMPLETION_PATH = "vllm", "prompt", "/v1/completions"

    def complete_prompt(self, body):
        prompt, choice = body["prompt"], {}
        if len(prompt) + body["max_tokens"] > self.max_model_len:
            raise BadRequest(f"This model's maximum context length is {self.max_model_len} tokens.")
        steps = self.sample_tokens(prompt, body, body["max_tokens"], body.get("seed"))
        if body.get("return_token_ids"):
            choice["token_ids"] = [token_id for token_id, _, _ in steps]
        if (count := body.get("logprobs")) is not None:
            assert body["return_tokens_as_token_ids"]
            rows = [(step[0], step[2 if self.logprobs_mode == "processed_logprobs" else 1]) for step in steps]
            choice["logprobs"] = {
                "token_logprobs": [row[token_id].item() for token_id, row in rows],
                "top_logprobs": [
                    {f"token_id:{i}": row[i].item() for i in [token_id, *row.topk(count).indices.tolist()]}
                    for token_id, row in rows
                ],
            }
        if (count := body.get("prompt_logprobs")) is not None:
            choice["prompt_logprobs"] = [None] + [
                {i: {"logprob": row[i].item()} for i in [token_id, *row.topk(count).indices.tolist()]}
                for token_id, row in zip(prompt[1:], self.compute_logprobs(prompt), strict=False)
            ]
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}


class MockSglang(MockServer):
    OWNER, TEXT_KEY, COMPLETION_PATH = "sglang", "text", "/generate"

    def complete_prompt(self, body):
        prompt, options = body["input_ids"], body["sampling_params"]
        if len(prompt) > self.max_model_len - 6 or len(prompt) + options["max_new_tokens"] > self.max_model_len:
            raise BadRequest("Requested token count exceeds the model's maximum context length.")
        steps = self.sample_tokens(prompt, options, options["max_new_tokens"], options.get("sampling_seed"))
        meta_info = {"prompt_tokens": len(prompt)}
        if body.get("return_logprob"):
            start, count = body["logprob_start_len"], body["top_logprobs_num"]
            rows = list(zip(prompt[start + 1 :], self.compute_logprobs(prompt)[start:], strict=False))
            meta_info["output_token_logprobs"] = [(row[i].item(), i, None) for i, _, row in steps]
            meta_info["input_token_logprobs"] = [(None, prompt[start], None)]
            meta_info["input_token_logprobs"] += [(row[i].item(), i, None) for i, row in rows]
            meta_info["input_top_logprobs"] = [None]
            meta_info["input_top_logprobs"] += [
                [(row[i].item(), i, None) for i in row.topk(count).indices.tolist()] for _, row in rows
            ]
        return {"output_ids": [token_id for token_id, _, _ in steps], "meta_info": meta_info}
