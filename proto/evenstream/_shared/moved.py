"""Keeps released module paths importable. An old module holds the very objects of the modules that replaced it."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "evenstream": {
        "access": "_shared.access",
        "buckets": "_shared.telemetry",
        "settings": "_shared.settings",
        "tracing": "_shared.telemetry",
    },
    "evenstream_backend": {
        "engine.abort": "engine.runner",
        "engine.compaction": "engine.cache.compaction",
        "engine.determinism": "loading.determinism",
        "engine.draft_model": "engine.drafting",
        "engine.prefix_cache": "engine.cache.prefix_cache",
        "engine.ram_tier": "engine.cache.ram_tier",
        "engine.slots": "engine.cache.slots",
        "engine.tokens": "tokens",
        "llama.abort": "llama.library",
        "llama.huge_pages": "llama.weights",
        "loading.adapters": "loading.generator",
        "models.convert.pre_tokenizers": "models.convert.bpe",
        "models.convert.tokenizer": "models.convert.checkpoint",
        "models.hub": "models.fetch",
        "models.quants": "models.source",
        "models.staging": "models.cache",
        "prompt.branches": "constraints.tools",
        "prompt.call_grammar": "constraints.call_grammar",
        "prompt.families": "output.families",
        "prompt.grammar": "constraints.grammar",
        "prompt.grammar.closing": "constraints.grammar.closing",
        "prompt.grammar.compiler": "constraints.grammar.compiler",
        "prompt.grammar.endings": "constraints.grammar.endings",
        "prompt.grammar.guard": "constraints.grammar.guard",
        "prompt.grammar.lexicon": "constraints.grammar.lexicon",
        "prompt.grammar.matching": "constraints.grammar.matching",
        "prompt.grammar.repetition": "constraints.grammar.guard",
        "prompt.grammar.rules": "constraints.grammar.rules",
        "prompt.grammar.trial": "constraints.grammar.trial",
        "prompt.grammar.trial_worker": "constraints.grammar.trial_worker",
        "prompt.habits": "prompt.capabilities",
        "prompt.planner": "constraints.output_plan",
        "prompt.preparer": "preparer",
        "prompt.schema": "constraints.schema",
        "prompt.schema.containers": "constraints.schema.containers",
        "prompt.schema.contradictions": "constraints.schema.contradictions",
        "prompt.schema.document": "constraints.schema.document",
        "prompt.schema.keywords": "constraints.schema.keywords",
        "prompt.schema.mistakes": "constraints.schema.keywords",
        "prompt.schema.patterns": "constraints.schema.patterns",
        "prompt.schema.recursion": "constraints.schema.contradictions",
        "prompt.schema.rewriter": "constraints.schema.rewriter",
        "prompt.schema.scalars": "constraints.schema.scalars",
        "prompt.shield": "prompt.escaping",
        "prompt.steering": "constraints.output_constraint",
        "prompt.tools": "constraints.tools prompt.chat",
        "rpc.board": "rpc.status",
        "rpc.choice": "rpc.outputs",
        "rpc.jobs": "rpc.generation",
        "rpc.observer": "rpc.tracker",
        "rpc.outbox": "rpc.outputs",
        "rpc.service": "rpc.servicer",
        "telemetry.state": "telemetry.metrics",
    },
    "evenstream_cli": {
        "bench.scenarios.capacity": "bench.scenarios.speed",
        "bench.scenarios.load": "bench.scenarios.sharing",
        "bench.summary": "bench.report",
        "bench.tables": "bench.report",
        "chat.screen": "terminal",
        "serve.names": "serve.plan",
        "serve.restarts": "serve.supervisor",
        "serve.sleeper": "serve.on_demand",
    },
    "evenstream_gateway": {
        "anthropic": "dialects.anthropic",
        "anthropic.errors": "dialects.anthropic.errors",
        "anthropic.messages": "dialects.anthropic.messages",
        "anthropic.reply": "dialects.anthropic.reply",
        "anthropic.request": "dialects.anthropic.request",
        "anthropic.routes": "dialects.anthropic.routes",
        "anthropic.writer": "dialects.anthropic.reply",
        "backends.on_demand": "backends.replica",
        "blocks": "translate",
        "blocks.block": "translate.blocks",
        "blocks.counting": "pipeline.unary",
        "blocks.formats": "translate.flat_formats",
        "blocks.sampling": "translate.options",
        "blocks.tools": "translate.tools",
        "blocks.writer": "translate.blocks",
        "dialect": "app",
        "generation": "pipeline",
        "generation.events": "pipeline.generate",
        "generation.fields": "pipeline.fields",
        "generation.options": "translate.options",
        "generation.pipeline": "pipeline.generate",
        "generation.unary": "pipeline.unary",
        "native": "admin",
        "native.operations": "admin.status",
        "native.tokens": "dialects.tokenize",
        "openai": "dialects.openai",
        "openai.chat_reply": "dialects.openai.chat translate.logprobs",
        "openai.chat_request": "dialects.openai.chat",
        "openai.completion_reply": "dialects.openai.completions",
        "openai.completion_request": "dialects.openai.completions",
        "openai.errors": "translate.errors",
        "openai.foreign_formats": "dialects.openai.options",
        "openai.messages": "translate.messages",
        "openai.mistakes": "translate.mistakes",
        "openai.models": "dialects.openai.models",
        "openai.options": "dialects.openai.options translate.options",
        "openai.replies": "dialects.openai.replies translate.endings",
        "openai.response_format": "translate.formats",
        "openai.routes": "dialects.openai.routes",
        "openai.tools": "translate.tools",
        "openai.unsupported": "translate.unsupported",
        "page": "admin",
        "page.cancel": "admin.cancel",
        "page.files": "admin.page",
        "page.routes": "admin.page",
        "responses": "dialects.responses",
        "responses.items": "dialects.responses.items",
        "responses.reply": "dialects.responses.objects",
        "responses.request": "dialects.responses.request",
        "responses.routes": "dialects.responses.routes",
        "responses.store": "dialects.responses.store",
        "responses.tools": "dialects.responses.tools",
        "responses.writer": "dialects.responses.reply",
        "telemetry": "admin",
        "telemetry.exposition": "admin.metrics",
        "telemetry.metrics": "http.telemetry",
        "telemetry.routes": "admin.metrics",
        "telemetry.spans": "http.telemetry",
        "telemetry.summary": "http.telemetry",
        "tls": "server",
        "vectors": "dialects.vectors",
        "vectors.embeddings": "dialects.vectors.embeddings",
        "vectors.options": "dialects.vectors.options",
        "vectors.rerank": "dialects.vectors.rerank",
        "vectors.routes": "dialects.vectors.routes",
    },
}
"""For each package, an old module and the modules that now hold its names."""

_RENAMED = {
    "Board": "RecentStats",
    "Courier": "OutputDispatcher",
    "Habits": "TemplateCaps",
    "Outbox": "OutputCollector",
    "Parcel": "PendingOutput",
    "Plan": "OutputPlan",
    "Shield": "SpecialTokenEscaper",
    "Sleeper": "OnDemandLoader",
    "Steering": "OutputConstraint",
    "find_habits": "find_capabilities",
}
"""Old names in moved modules. A module that kept its path ends with its own aliases."""

_HOMES = {
    f"{package}.{old}": [f"{package}.{home}" for home in homes.split()]
    for package, modules in _MOVED.items()
    for old, homes in modules.items()
}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _HOMES:
            return None
        return ModuleSpec(name, self, is_package=any(old.startswith(f"{name}.") for old in _HOMES))

    def exec_module(self, module: ModuleType) -> None:
        names = {
            name: value
            for home in reversed(_HOMES[module.__name__])
            for name, value in vars(import_module(home)).items()
            if not name.startswith("__") and not (isinstance(value, ModuleType) and hasattr(module, "__path__"))
        }
        for name in names:
            if f"{module.__name__}.{name}" in _HOMES:  # Imported later, this submodule would replace its namesake.
                import_module(f"{module.__name__}.{name}")
        vars(module).update({old: names[new] for old, new in _RENAMED.items() if new in names} | names)


sys.meta_path.insert(0, _Finder())
