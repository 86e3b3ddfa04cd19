"""What /metrics reports. A reply is one choice of a request, and is counted when it ends."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from specrace.engine.request import Request

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
_DEEPEST = 16  # Deeper guesses are not counted, which bounds the number of labels.


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"specrace_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(f"specrace_{name}", meaning, buckets=buckets, registry=registry)

        self.running = Gauge("specrace_replies_running", "Replies in the batch.", registry=registry)
        self.waiting = Gauge("specrace_replies_waiting", "Replies in the queue.", registry=registry)
        self.unread = Gauge("specrace_unread_bytes", "Bytes of replies that wait for their readers.", registry=registry)
        self.turned_away = counter("requests_turned_away", "Requests that met a full queue.")
        self.first_token_s = histogram("first_token_seconds", "From a request's arrival to a reply's first token.")
        self._reply_s = histogram("reply_seconds", "From a request's arrival to a reply's end.")
        self._per_call = histogram("tokens_per_target_call", "A reply's gain from a call.", (1, 2, 3, 4, 6, 8, 12, 16))
        self._replies = counter("replies", "Replies, by how they ended.", "outcome")
        self._tokens = counter("tokens", "Tokens of prompts, those of them that were cached, and new ones.", "kind")
        self._guessed = counter("rounds_guessed", "Rounds whose tree had a guess at this depth.", "depth")
        self._accepted = counter("rounds_accepted", "Rounds that accepted a guess at this depth.", "depth")

    def count(self, request: Request, outcome: str, elapsed_s: float) -> None:
        stats = request.stats
        self._replies.labels(outcome).inc()
        if request.completion is not None:
            self._reply_s.observe(elapsed_s)
        for kind, count in ("prompt", stats.prompt_tokens), ("cached", stats.cached_tokens), ("new", stats.new_tokens):
            self._tokens.labels(kind).inc(count)
        for (tree_depth, num_tokens), num_rounds in request.rounds.items():
            for _ in range(num_rounds):
                self._per_call.observe(num_tokens)
            for depth in range(1, min(tree_depth, _DEEPEST) + 1):
                self._guessed.labels(depth).inc(num_rounds)
                self._accepted.labels(depth).inc(num_rounds * (num_tokens > depth))
