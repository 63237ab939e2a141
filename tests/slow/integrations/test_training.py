"""The three frameworks, on real ranks that import them once."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import aggbench
from aggbench import comm, integrations
from aggbench.aggregators import observer
from aggbench.analysis import reader
from aggbench.backend import meter
from aggbench.errors import InputError
from aggbench.training.recording.recorder import close_current
from tests import test_public
from tests.slow.integrations.checks import (
    DILOCO,
    assert_alike_on_all_ranks,
    assert_near,
    assert_same,
)

each_framework = pytest.mark.parametrize("framework", ["transformers", "accelerate", "lightning"])


def trained_bytes(run):
    return sum(p.nbytes for p in run.model.parameters() if p.requires_grad)


@each_framework
def test_allreduce_equals_the_stock_framework(on, framework, tmp_path):
    def work(runs, _):
        stock = runs.Run(tmp_path / "a", dropout=0.1)(framework)
        ours = runs.Run(tmp_path / "b", "allreduce", dropout=0.1)(framework)
        (assert_near if dist.get_world_size() == 3 else assert_same)(ours.weights, stock.weights)
        assert trained_bytes(stock) <= stock.bytes_in_step(2) < 1.1 * trained_bytes(stock)

    on(3, work)
    on(4, work)  # To divide by four rounds nothing, whether before the sum or after it.


@each_framework
@pytest.mark.parametrize("lora", [False, True])
def test_a_compressor_gets_accumulated_gradients_before_clipping(on, framework, lora, tmp_path):
    def work(runs, reference):
        run = runs.Run(tmp_path, "topk:ratio=0.125", lora=lora)(framework)
        assert_near(run.weights, reference.replay(run, reference.topk(0.125))[-1])
        assert run.bytes_in_step(2) < 0.3 * trained_bytes(run) + 200

    on(3, work)


@each_framework
def test_under_diloco_ddp_is_silent_and_the_mean_is_evaluated_and_saved(on, framework, tmp_path):
    def work(runs, reference):
        run = runs.Run(tmp_path / "a", DILOCO)(framework)
        means = reference.replay(run, after_step=reference.diloco(5))
        # Trainer gathers the number of tokens, and Lightning asks whether to stop.
        assert max(map(run.bytes_in_step, (2, 3, 5, 7))) <= 16
        assert trained_bytes(run) <= run.bytes_in_step(6) < 1.01 * trained_bytes(run)
        for step, evaluated in zip((4, 8), run.evaluated, strict=True):
            assert_near(evaluated, means[step])
            assert_near(run.saved_weights(step), means[step])
            assert_alike_on_all_ranks(evaluated)
        assert_same(run.weights, run.evaluated[-1])
        assert_close(
            run.weights["tokens_seen"], reference.mean(torch.stack(run.batches).sum() * 1.0)
        )

        unevaluated = runs.Run(tmp_path / "b", DILOCO, validates=False)(framework)
        assert_same(unevaluated.weights, run.weights)
        assert_same(unevaluated.saved_weights(4), run.saved_weights(4))

    on(3, work)


@each_framework
def test_under_lora_the_frozen_model_is_never_sent_or_changed(on, framework, tmp_path):
    def work(runs, reference):
        run = runs.Run(tmp_path, DILOCO, lora=True)(framework)
        means = reference.replay(run, after_step=reference.diloco(5))
        assert_near(run.weights, means[-1])
        frozen = [name for name in run.weights if "lora" not in name]
        assert all(torch.equal(run.weights[name], means[0][name]) for name in frozen)
        assert run.bytes_in_step(6) < 1.1 * trained_bytes(run)
        assert run.sent[-1] - run.sent[0] < sum(run.weights[name].nbytes for name in frozen)

    on(3, work)


@each_framework
def test_a_host_acts_as_one_worker_under_hierarchical_diloco(on, framework, tmp_path):
    def work(runs, reference):
        spec = f"hierarchical:between=({DILOCO}),ranks_per_host=2"
        run, (host, _) = runs.Run(tmp_path / "a", spec)(framework), dist.new_subgroups(2)

        def within_host(trained):
            for p in trained:
                p.grad = reference.mean(p.grad, host)

        assert_near(run.weights, reference.replay(run, within_host, reference.diloco(5))[-1])
        resumed = runs.Run(tmp_path / "b", spec, resume=run.checkpoint(4))(framework)
        assert_same(resumed.weights, run.weights)

    on(4, work)


@each_framework
@pytest.mark.parametrize(
    ("spec", "settings"),
    [
        ("topk:ratio=0.1,momentum=0.9", {}),
        ("powersgd:rank=2", {"bf16": True, "lora": True}),
        ("hierarchical:between=(qsgd:bits=4),ranks_per_host=1", {"options": {"bucket_mb": 0.02}}),
        ("diloco:period=5,inner=(topk:ratio=0.1)", {"bf16": True}),
        ("diloco:period=2", {"lora": True}),
        ("sparseloco:period=4,fragments=2,delay=1,alpha=0.5", {}),  # It is saved in flight.
        ("noloco:period=2", {}),
        ("demo", {}),
        ("choco", {}),
        ("allreduce", {"options": {"target": "weights"}}),
    ],
)
def test_resuming_is_bit_for_bit(on, framework, spec, settings, tmp_path):
    def work(runs, _):
        whole = runs.Run(tmp_path / "a", spec, dropout=0.1, **settings)(framework)
        assert whole.dtypes == {torch.bfloat16 if whole.bf16 else torch.float32}
        if comm.rank() == 0:  # As when a job is restarted elsewhere.
            shutil.move(whole.folder, tmp_path / "moved")
        comm.barrier()
        whole.folder = tmp_path / "moved"
        resumed = runs.Run(
            tmp_path / "b", spec, dropout=0.1, resume=whole.checkpoint(4), **settings
        )
        assert len(resumed(framework).batches) == len(whole.batches) // 2
        assert_same(resumed.weights, whole.weights)

    on(3, work)


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return comm.broadcast(" ".join(str(each.message) for each in caught))


@each_framework
def test_a_checkpoint_that_does_not_fit_is_refused_or_warned_of(on, framework, tmp_path):
    def resume(runs, spec, source):
        run = runs.Run(tmp_path / "resumed", spec, resume=source.checkpoint(4))
        return warnings_of(lambda: run(framework))

    def work(runs, _):
        stock = runs.Run(tmp_path / "stock")(framework)
        assert "holds no state of a strategy" in resume(runs, DILOCO, stock)
        ours = runs.Run(tmp_path / "ours", DILOCO)(framework)
        assert "afresh" not in resume(runs, DILOCO, ours)
        for other in "topk", "gossip":
            with pytest.raises(InputError, match=r"does not fit .* saved with .* delete its files"):
                resume(runs, other, ours)

        earlier, later = (
            next(p for p in ours.folder.rglob("*rank_1.pt") if step in str(p.relative_to(tmp_path)))
            for step in "48"
        )
        original = earlier.read_bytes()
        for damage, problem in [
            (lambda: shutil.copy(later, earlier), "from different steps"),
            (lambda: earlier.write_bytes(original[:500]), r"rank_1\.pt cannot be read"),
            (earlier.unlink, r"rank_1\.pt is missing"),
        ]:
            comm.barrier()
            if comm.rank() == 1:
                damage()
            with pytest.raises(InputError, match=problem):
                resume(runs, DILOCO, ours)

        # A stock run overwrites the checkpoint, and leaves the ranks' files of the run before.
        if comm.rank() == 0:
            shutil.copytree(stock.folder, ours.folder, dirs_exist_ok=True)
        comm.barrier()
        assert "has other weights" in resume(runs, DILOCO, ours)
        runs.Run(tmp_path / "three", DILOCO)(framework)

    def on_more_ranks(runs, _):
        assert "saved by 3 ranks" in resume(runs, DILOCO, runs.Run(tmp_path / "three"))

    on(3, work)
    on(4, on_more_ranks)


def test_trainer_resumes_within_an_epoch_and_loads_the_best_model(on, tmp_path):
    def work(runs, _):
        def train(resume=None, **settings):
            run = runs.Run(tmp_path, dropout=0.1)
            run.model = run.make_model()
            trainer = runs.make_trainer(run, eval_strategy="steps", eval_steps=1, **settings)
            assert integrations.transformers.attach(trainer, agg := aggbench.create(DILOCO)) is agg
            trainer.train(resume)
            return trainer, runs.snapshot(run.model)

        _, whole = train(save_strategy="steps", save_steps=5)
        if comm.rank() == 0:
            shutil.rmtree(tmp_path / "checkpoint-8")
        comm.barrier()
        assert_same(train(True, save_strategy="steps", save_steps=5)[1], whole)

        best = {"metric_for_best_model": "loss", "load_best_model_at_end": True}
        trainer, weights = train(save_strategy="best", **best)
        assert trainer.state.best_global_step < 8
        assert_alike_on_all_ranks(weights)
        assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric

    on(3, work)


@pytest.mark.parametrize("spec", ["topk", DILOCO])
def test_a_trainer_trains_again_with_a_new_model_or_the_same(on, spec, tmp_path):
    def work(runs, _):
        run = runs.Run(tmp_path)
        run.model = run.make_model()
        trainer = runs.make_trainer(run, save_strategy="no", learning_rate=0.01)
        trainer.model_init = lambda: run.make_model()
        agg = integrations.transformers.attach(trainer, spec)
        trainer.train()
        first = runs.snapshot(trainer.model)
        trainer.train()
        assert_same(runs.snapshot(trainer.model), first)
        trainer.model_init = None
        trainer.train()
        calls = sum(agg.state_dict()[target]["calls"] for target in ("grads", "weights"))
        assert calls == (8 if spec == DILOCO else 16)

    on(3, work)


@pytest.mark.parametrize("spec", ["topk", DILOCO, f"hierarchical:between=({DILOCO})"])
def test_evaluating_before_training_changes_nothing(on, spec, tmp_path):
    def work(runs, _):
        def train(evaluates):
            run = runs.Run(tmp_path)
            run.model = run.make_model()
            trainer = runs.make_trainer(run, save_strategy="no")
            if evaluates:
                trainer.evaluate()
            integrations.transformers.attach(trainer, spec)
            trainer.train()
            return runs.snapshot(run.model)

        assert_same(train(evaluates=True), train(evaluates=False))

    on(3, work)


def test_a_callback_that_evaluates_gets_the_mean_and_disturbs_nothing(on, tmp_path):
    def work(runs, _):
        class Evaluating(runs.transformers.TrainerCallback):
            def on_substep_end(self, *_, **__):
                trainer.evaluate()

        expected, run = runs.Run(tmp_path, DILOCO)("transformers"), runs.Run(tmp_path)
        run.model, evaluated = run.make_model(), []
        run.model.register_forward_pre_hook(
            lambda model, _: None if model.training else evaluated.append(runs.snapshot(model))
        )
        trainer = runs.make_trainer(run)
        integrations.transformers.attach(trainer, DILOCO)
        trainer.add_callback(Evaluating())
        trainer.train()
        assert_same(dict(run.model.named_parameters()), dict(expected.model.named_parameters()))
        assert_alike_on_all_ranks(evaluated[2])

    on(3, work)


def test_lightning_removes_and_follows_the_ranks_files_with_its_own(on, tmp_path):
    def work(runs, _):
        def train(folder, resume=None, **more):
            run = runs.Run(tmp_path / folder, DILOCO)
            keeper = runs.ModelCheckpoint(run.folder, "{step}", save_last="link")
            module = runs.Module(run.make_model())
            runs.fit(runs.make_lightning(run, callbacks=keeper, **more), module, resume)
            comm.barrier()
            return runs.snapshot(module)

        whole = train("a")
        files = [f"step=8.ckpt.aggregation_rank_{rank}.pt" for rank in range(3)]
        assert {p.name for p in (tmp_path / "a").iterdir()} == {"last.ckpt", "step=8.ckpt", *files}
        train("b", max_epochs=1)
        assert_same(train("b", "last"), whole)

    on(3, work)


def test_lightning_saves_during_validation_and_fits_again_after_an_error_there(on, tmp_path):
    def work(runs, _):
        class Failing(runs.Module):
            def on_validation_epoch_end(self):
                if self.global_step == 8 and failures:
                    raise failures.pop()

        expected, failures = runs.Run(tmp_path / "a", DILOCO)("lightning"), [KeyError("mine")]
        run = runs.Run(tmp_path / "b", DILOCO)
        keeper = runs.ModelCheckpoint(run.folder, "{step}", save_on_train_epoch_end=False)
        module, trainer = Failing(run.make_model()), runs.make_lightning(run, callbacks=keeper)
        torch.manual_seed(1 + comm.rank())
        with pytest.raises(KeyError, match="mine"):
            runs.fit(trainer, module)
        name = f"step=4.ckpt.aggregation_rank_{comm.rank()}.pt"
        ours, theirs = (torch.load(each.folder / name)["weights"] for each in (run, expected))
        del ours["model.tokens_seen"], theirs["model.tokens_seen"]
        assert_same(ours, theirs)
        runs.fit(trainer, module)
        assert_alike_on_all_ranks(runs.snapshot(module))

    on(3, work)


def test_lightning_with_manual_optimization_and_two_optimizers(on, tmp_path):
    def work(runs, _):
        class Manual(runs.Module):
            def training_step(self, batch):
                for optimizer in self.optimizers():
                    with optimizer.toggle_model():
                        self.manual_backward(self.model(**batch).loss)
                        optimizer.step()
                        optimizer.zero_grad()

            def configure_optimizers(self):
                return [runs.adam(self.model.transformer.h), runs.adam(self.model.transformer.wte)]

        def train(folder, resume=None):
            run = runs.Run(tmp_path / folder, "localsgd:period=7")
            module = Manual(run.make_model())
            module.automatic_optimization = False
            trainer = runs.make_lightning(run, accumulate_grad_batches=1, gradient_clip_val=None)
            runs.fit(trainer, module, resume)
            assert trainer.strategy.agg.state_dict()["weights"]["calls"] == trainer.global_step
            return runs.snapshot(module)

        assert_alike_on_all_ranks(whole := train("a"))
        assert_same(train("b", tmp_path / "a/step=16.ckpt"), whole)

    on(3, work)


def test_accelerate_starts_two_models_alike_and_resumes_each(on, tmp_path):
    def work(runs, _):
        def prepare(spec):
            torch.manual_seed(comm.rank())
            model = torch.nn.Linear(4, 4)
            return integrations.accelerate.prepare(accelerator, model, runs.adam(model), spec)

        def step():
            for model, optimizer in pairs:
                optimizer.zero_grad()
                accelerator.backward(model(torch.randn(2, 4)).square().sum())
                optimizer.step()
            return [runs.snapshot(model) for model, _ in pairs]

        accelerator = runs.make_accelerator()
        pairs = [prepare("topk:ratio=0.2"), prepare(DILOCO)]
        assert_alike_on_all_ranks(runs.snapshot(pairs[1][0]))
        step(), step()
        accelerator.save_state(tmp_path)
        expected = step()
        comm.barrier()
        accelerator.load_state(tmp_path)
        assert_same(step(), expected)
        averaged = integrations.accelerate.averaged_weights(pairs[1][0])
        with averaged, pytest.raises(InputError, match="stepped on averaged weights"):
            step()

    on(3, work)


def test_one_process_trains_as_usual_and_is_told_so(on, tmp_path):
    def work(runs, _):
        for framework in runs.FRAMEWORKS:
            stock = runs.Run(tmp_path / framework)(framework)
            for spec in "topk", DILOCO:
                run = runs.Run(tmp_path / f"{framework}-{spec[:4]}", spec)
                with pytest.warns(UserWarning, match="one process, so the strategy is not used"):
                    assert_same(run(framework).weights, stock.weights)

    on(1, work)


def test_the_names_and_arguments_are_those_that_are_pinned(on):
    def work(*_):
        pinned = (Path(test_public.__file__).parent / "public.txt").read_text().splitlines()
        modules = integrations.accelerate, integrations.lightning, integrations.transformers
        found = [line for module in modules for line in test_public.exported_by(module)]
        assert {*found} == {line for line in pinned if line.startswith("aggbench.integrations.")}

    on(1, work)


def test_what_cannot_work_is_refused_with_the_remedy(on, tmp_path):
    def work(runs, _):
        from accelerate import DDPCommunicationHookType, DistributedDataParallelKwargs
        from lightning.pytorch.plugins import MixedPrecision
        from torch.distributed.fsdp import fully_shard

        def prepare(spec, model=None, options=(), **ours):
            model = model or torch.nn.Linear(4, 4)
            accelerator = runs.make_accelerator(**dict(options))
            integrations.accelerate.prepare(accelerator, model, runs.adam(model), spec, **ours)

        def train(spec, times=1, **settings):
            trainer = runs.make_trainer(run, **settings)
            for _ in range(times):
                integrations.transformers.attach(trainer, spec)
            trainer.train()

        def in_float16():
            plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
            runs.fit(
                runs.make_lightning(run, precision=None, plugins=plugin), runs.Module(run.model)
            )

        run, strategy = runs.Run(tmp_path, DILOCO), integrations.lightning.AggregationStrategy
        run.model, (alone, _) = run.make_model(), dist.new_subgroups(1)
        prepared_for_evaluation = runs.make_accelerator().prepare_model(
            torch.nn.Linear(4, 4), evaluation_mode=True
        )
        hook = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
        for attempt, remedy in [
            (lambda: strategy("topq"), "Did you mean 'topk'"),
            (lambda: strategy("topk", ddp_comm_hook=print), "place of ddp_comm_hook"),
            (lambda: strategy("diloco", target="grads"), "leave out target"),
            (lambda: strategy("gossip", target="grads"), 'pass target="weights"'),
            (lambda: prepare("topk", options={"cpu": False}), r"Accelerator\(cpu=True\)"),
            (lambda: prepare("topk", options={"kwargs_handlers": [hook]}), "comm_hook"),
            (lambda: prepare("topk", fully_shard(torch.nn.Linear(4, 4))), "is sharded"),
            (lambda: prepare("topk", prepared_for_evaluation), "newly made model"),
            (lambda: prepare(aggbench.create("diloco", group=alone)), "strategy's group"),
            (lambda: integrations.accelerate.averaged_weights(run.model), "has no strategy"),
            (lambda: train("topk", use_cpu=False), r"use_cpu=True"),
            (lambda: train("topk", times=2), "call attach once"),
            (lambda: train(DILOCO, ddp_static_graph=True), "static_graph"),
            (lambda: train(DILOCO, enable_jit_checkpoint=True), "set save_steps"),
            (in_float16, "train in bfloat16"),
        ]:
            with pytest.raises(InputError, match=remedy):
                attempt()

    on(3, work)


@each_framework
@pytest.mark.parametrize("spec", ["topk:ratio=0.1", "localsgd:period=2"])
def test_a_recording_changes_nothing_and_counts_the_steps_alone(on, framework, spec, tmp_path):
    def work(runs, _):
        plain = runs.Run(tmp_path / "plain", spec)(framework)
        run = runs.Run(tmp_path / "run", spec, {"record": tmp_path / "run.json"})(framework)
        if observer.active is not None:  # A loop under Accelerate has no end to be told of.
            close_current()
            meter.active = None
        assert_same(run.weights, plain.weights)
        if comm.rank() == 0:
            (case,) = reader.read(tmp_path / "run.json")["cases"]
            assert (case["spec"], case["recorded_steps"]) == (spec, 8)
            assert case["waiting_s"] > 0
            assert case["relative_error"] is not None
            if framework != "accelerate":
                sent = (plain.bytes_in_step(2) + plain.bytes_in_step(3)) / 2
                assert case["payload_bytes"] == pytest.approx(sent, rel=0.05)

    on(2, work)


def test_a_recording_shows_in_each_frameworks_logger(on, tmp_path):
    def work(runs, _):
        run = runs.Run(tmp_path, "qsgd", {"record": tmp_path / "run.json"}, validates=False)
        run.model = run.make_model()
        trainer = runs.make_trainer(run, logging_steps=4, save_strategy="no")
        integrations.transformers.attach(trainer, run.spec, **run.options)
        trainer.train()
        assert trainer.state.log_history[0]["aggbench/wire_bytes"] > 0

        logger = runs.lightning.pytorch.loggers.CSVLogger(tmp_path, "logs", 0)
        trainer = runs.make_lightning(run, logger=logger, log_every_n_steps=4)
        runs.fit(trainer, runs.Module(run.make_model()))

        accelerator, model, logged = runs.make_accelerator(), torch.nn.Linear(2, 1), []
        accelerator.log = lambda values, step: logged.append((step, values))
        model, optimizer = integrations.accelerate.prepare(
            accelerator, model, runs.adam(model), run.spec, **run.options
        )
        for _ in range(50):
            accelerator.backward(model(torch.ones(2)).sum())
            optimizer.step()
        close_current()
        if comm.rank() == 0:
            assert "aggbench/waiting_s" in Path(logger.log_dir, "metrics.csv").read_text()
            assert [(step, "aggbench/loss" in values) for step, values in logged] == [(50, True)]
            for name in ("run.json", "run-2.json", "run-3.json"):
                assert reader.read(tmp_path / name)["cases"][0]["history"][-1]["loss"]

    on(2, work)
