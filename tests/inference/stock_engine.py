"""An engine over stock transformers, as a user would write one. It gives only tokens and log-probs."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlhf


class StockEngine(rlhf.Engine):
    def __init__(self, model):
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.waiting = {}

    def submit(self, request):
        self.waiting[request.id] = request

    def abort(self, id):
        self.waiting.pop(id, None)

    def update_weights(self, weights, version):
        if weights.adapter_config and not hasattr(self.model, "peft_config"):
            self.model.add_adapter(weights.adapter_config)
            self.model.eval()
        for name, tensor in weights:
            self.model.get_parameter(name).data.copy_(tensor)
        self.version = version

    @torch.no_grad()
    def step(self):
        _, request = self.waiting.popitem()
        generator = torch.Generator().manual_seed(request.seed)
        tokens, log_probs, reason = [], [], None
        while reason is None:
            logits = self.model(input_ids=torch.tensor([request.tokens + tokens])).logits[0, -1]
            distribution = (logits / (request.temperature or 1)).log_softmax(-1)
            drawn = distribution.exp().multinomial(1, generator=generator)
            tokens.append(int(drawn if request.temperature else distribution.argmax()))
            log_probs.append(float(distribution[tokens[-1]]))
            if tokens[-1] in request.stop_ids:
                reason = "stop_token"
            elif any(stop in self.tokenizer.decode(tokens) for stop in request.stop_strings):
                reason = "stop_string"
            elif len(tokens) == request.max_tokens:
                reason = "length"
        return [rlhf.Completion(request.id, tokens, log_probs, reason, self.version, self.version)]
