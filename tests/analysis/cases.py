"""Result files made by hand."""

import json

from aggbench.analysis import results
from aggbench.network.trace import Pattern, Trace

SHARED = {
    "model": "mlp",
    "layout": "packed",
    "target": "grads",
    "op": "avg",
    "world_size": 4,
    "device": "cpu",
    "backend": "shm",
    "dtype": "float32",
    "link": "local",
    "tensors": 6,
    "elements": 10**6,
    "status": "ok",
    "period": 1,
    "options": {},
}


def case(spec, samples_ms, **more):
    samples = [sample / 1000 for sample in samples_ms]
    times = {"samples_s": samples, "median_s": sorted(samples)[len(samples) // 2]}
    return SHARED | times | {"strategy": spec, "spec": spec} | more


def counted(spec, compute_ms, *calls, world_size=2, **more):
    """Each call is `(kind, bytes)`."""
    operations = [
        {"kind": kind, "bytes": size, "peers": 1 if kind == "send" else world_size - 1, "count": 1}
        for kind, size in calls
    ]
    figures = {"compute_s": compute_ms / 1000, "decode_s": 0, "relative_error": 0}
    figures |= {"operations": operations, "wire_bytes": sum(size for _, size in calls)}
    return case(spec, [compute_ms + 1], world_size=world_size, **figures | more)


def document(*cases, **more):
    head = results.new_document("run", "aggbench run", machine_info={"cores": 8})
    return head | {"cases": [*cases]} | more


def save(name, *cases, **more):
    with open(name, "w") as file:  # noqa: PTH123
        json.dump(document(*cases, **more), file)
    return name


def traced(spec, calls_of, world_size=2, ranks_per_host=1, compute_ms=0, **more):
    """`calls_of(rank, world_size, ranks_per_host)` gives a rank's calls in a step."""
    calls = {rank: calls_of(rank, world_size, ranks_per_host) for rank in range(world_size)}
    trace = Trace([Pattern(calls)], [rank // ranks_per_host for rank in range(world_size)])
    sent = [(call.kind, call.bytes) for call in calls[0] if call.kind != "recv"]
    name, _, between = spec.partition(":between=")
    about = {"strategy": name, "options": {"between": between} if between else {}}
    about |= {"trace": trace.to_json(), "send_rounds": int(any(k == "send" for k, _ in sent))}
    return counted(spec, compute_ms, *sent, world_size=world_size) | about | more
