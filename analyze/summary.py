"""All that the analyses need to know of one run. It is a pure function of that run's files."""

from msgspec import Struct

from seamtap.recordings.reader import Run
from seamtap.recordings.rows import Row, run_columns


class Summary(Struct):
    row: Row  # as `seamtap runs` prints it
    models: list[str]
    latencies_ms: list[float]
    ttfts_ms: list[float]
    warnings: list[str]

    @property
    def name(self) -> str:
        return str(self.row["run"])

    @property
    def resolved(self) -> bool | None:
        verdict: bool | None = self.row["resolved"]
        return verdict

    @property
    def tokens(self) -> int | None:
        """Charged tokens: prompt plus completion."""
        prompt, completion = self.row["prompt_tokens"], self.row["completion_tokens"]
        return None if prompt is None and completion is None else (prompt or 0) + (completion or 0)

    def label(self, key: str) -> str | None:
        """A label. Where the run has none of that name, `run` is its name and `model` what its calls asked for."""
        labels: dict[str, str] = self.row["labels"]
        if key in labels:
            return labels[key]
        return {"run": self.name, "model": "+".join(self.models) or None}.get(key)


def summarize(run: Run) -> Summary:
    calls = [call for call in run.calls if call.is_model_call]
    # Timings are of answers only: a quick error would flatter them.
    answers = [call.response for call in calls if call.response and call.outcome == "complete"]
    answers = [answer for answer in answers if (answer.status or 200) < 400]
    return Summary(
        row=run_columns(run, run.tally),
        models=sorted({call.request.model for call in calls if call.request.model}),
        latencies_ms=[answer.latency_ms for answer in answers if answer.latency_ms is not None],
        ttfts_ms=[answer.ttft_ms for answer in answers if answer.ttft_ms is not None],
        warnings=run.warnings,
    )
