"""The strategy beside a user's own callbacks, optimizers and modes."""

import pytest
import torch
import torch.distributed as dist

import aggbench
from aggbench import comm, integrations
from aggbench.errors import InputError
from tests.slow.integrations.checks import DILOCO, assert_alike_on_all_ranks, assert_same


def test_lightning_hooks_that_swap_weights_to_validate_disturb_nothing(on, tmp_path):
    def work(runs, _):
        class Swapping(runs.lightning.Callback):
            def on_validation_start(self, trainer, module):
                self.kept = runs.snapshot(module)
                assert_alike_on_all_ranks(self.kept)
                module.load_state_dict({name: value / 2 for name, value in self.kept.items()})

            def on_validation_end(self, trainer, module):
                module.load_state_dict(self.kept)

            def on_train_end(self, trainer, module):
                self.exported = runs.snapshot(module)
                module.model.tokens_seen.fill_(comm.rank())

        def train(*callbacks):
            run = runs.Run(tmp_path, DILOCO)
            module = runs.Module(run.make_model())
            trainer = runs.make_lightning(run, callbacks=[*callbacks], enable_checkpointing=False)
            runs.fit(trainer, module)
            return runs.snapshot(module)

        expected, weights = train(), train(swapping := Swapping())
        assert_same(swapping.exported, expected)
        assert_same(weights, expected | {"model.tokens_seen": torch.tensor(1.0)})

    on(3, work)


def test_lightning_finds_the_checkpoint_of_a_job_that_slurm_requeued(on, tmp_path):
    def work(runs, _):
        def train(epochs, resume=None):
            run = runs.Run(tmp_path, "topk")
            module = runs.Module(run.make_model())
            settings = {"callbacks": [], "enable_checkpointing": False, "max_epochs": epochs}
            runs.fit(trainer := runs.make_lightning(run, **settings), module, resume)
            return trainer, runs.snapshot(module)

        _, whole = train(2)
        train(1)[0].save_checkpoint(tmp_path / "hpc_ckpt_1.ckpt")
        assert_same(train(2, "hpc")[1], whole)

    on(2, work)


def test_lightning_unfreezes_layers_and_finds_a_rate(on, tmp_path):
    def work(runs, _):
        class Unfreezing(runs.lightning.pytorch.callbacks.BaseFinetuning):
            def freeze_before_training(self, module):
                self.freeze(module.model.transformer.h)

            def finetune_function(self, module, epoch, optimizer):
                if epoch == 1:
                    self.unfreeze_and_add_param_group(module.model.transformer.h, optimizer)
                elif epoch > 1:  # Lightning resumes the optimizer's groups, but not this.
                    self.make_trainable(module.model.transformer.h)

        class Tuned(runs.Module):
            lr = 0.01

            def configure_optimizers(self):
                return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], self.lr)

        def train(folder, *callbacks, resume=None):
            run = runs.Run(tmp_path / folder, "diloco:period=3")
            keeper = runs.ModelCheckpoint(run.folder, "{step}", save_top_k=-1)
            module = Tuned(run.make_model())
            trainer = runs.make_lightning(run, callbacks=[*callbacks, keeper], max_epochs=3)
            runs.fit(trainer, module, resume)
            return runs.snapshot(module)

        assert_alike_on_all_ranks(whole := train("a", Unfreezing()))
        for step in 4, 8:
            resumed = train(f"b{step}", Unfreezing(), resume=tmp_path / f"a/step={step}.ckpt")
            assert_same(resumed, whole)
        finder = runs.lightning.pytorch.callbacks.LearningRateFinder
        assert_alike_on_all_ranks(train("c", finder(num_training_steps=3, update_attr=False)))

    on(2, work)


def test_lightning_saves_after_an_error_without_the_other_ranks(on, tmp_path):
    def work(runs, _):
        class Failing(runs.Module):
            def on_train_epoch_end(self):
                self.own, self.sent = runs.snapshot(self), counted.payload_bytes
                raise KeyError("mine")

        run = runs.Run(tmp_path, DILOCO)
        keeper = runs.lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path, "error")
        module, trainer = Failing(run.make_model()), runs.make_lightning(run, callbacks=keeper)
        with runs.meter.recording() as counted, pytest.raises(KeyError, match="mine"):
            runs.fit(trainer, module)
        assert counted.payload_bytes == module.sent
        if comm.rank() == 0:
            assert_same(torch.load(tmp_path / "error.ckpt")["state_dict"], module.own)

    on(2, work)


def test_a_second_run_from_reloaded_weights_owes_nothing_to_the_first(on, tmp_path):
    def work(runs, _):
        run = runs.Run(tmp_path)
        run.model = run.make_model()
        initial, trainer = runs.snapshot(run.model), runs.make_trainer(run, save_strategy="no")
        trainer.optimizer = torch.optim.SGD(run.model.parameters(), 0.1)
        integrations.transformers.attach(trainer, DILOCO)
        trainer.train()
        first = runs.snapshot(run.model)
        run.model.load_state_dict(initial)
        trainer.train()
        assert_same(runs.snapshot(run.model), first)

    on(2, work)


def test_trainer_saves_the_mean_when_an_evaluation_asks_to_save(on, tmp_path):
    def work(runs, _):
        class Saving(runs.transformers.TrainerCallback):
            def on_evaluate(self, args, state, control, **_):
                control.should_save = True

        expected, run = runs.Run(tmp_path / "a", DILOCO)("transformers"), runs.Run(tmp_path / "b")
        run.model = run.make_model()
        trainer = runs.make_trainer(run, save_strategy="no")
        integrations.transformers.attach(trainer, DILOCO)
        trainer.add_callback(Saving())
        trainer.train()
        for step in 4, 8:
            ours, theirs = run.saved_weights(step), expected.saved_weights(step)
            assert_same(ours | {"tokens_seen": 0}, theirs | {"tokens_seen": 0})

    on(3, work)


def test_trainer_evaluates_under_an_optimizer_that_has_modes(on, tmp_path):
    def work(runs, _):
        class WithModes(torch.optim.SGD):
            """Like a schedule-free optimizer, it moves the weights to evaluate, and back."""

            scale = 1.0

            def _rescale(self, scale):
                for p in self.param_groups[0]["params"]:
                    p.data *= scale / self.scale
                self.scale = scale

            def train(self):
                self._rescale(1.0)

            def eval(self):
                self._rescale(0.5)

        def train(**settings):
            run = runs.Run(tmp_path)
            run.model = run.make_model()
            trainer = runs.make_trainer(run, **settings)
            trainer.optimizer = WithModes(run.model.parameters(), 0.1)
            integrations.transformers.attach(trainer, DILOCO)
            trainer.train()
            trainer.optimizer.train()
            return runs.snapshot(run.model)

        expected = train(eval_strategy="no", save_strategy="no")
        assert_same(train(save_strategy="no"), expected)
        assert_same(train(), expected)

    on(3, work)


@pytest.mark.parametrize("spec", ["powersgd:rank=2", "diloco:period=4"])
def test_trainer_resumes_with_short_last_steps_and_activation_checkpointing(on, spec, tmp_path):
    def work(runs, _):
        def train(folder, resume=None, **more):
            run = runs.Run(tmp_path / folder, dropout=0.1)
            run.model = run.make_model()
            settings = {"gradient_accumulation_steps": 3, "lr_scheduler_type": "linear"}
            every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
            trainer = runs.make_trainer(
                run, save_strategy="steps", **settings, **every_step, **more
            )
            integrations.transformers.attach(trainer, spec)
            trainer.train(resume)
            comm.barrier()
            return runs.snapshot(run.model)

        whole = train("a")
        more = {"activation_checkpointing": True, "save_total_limit": 1}
        assert_same(train("b", tmp_path / "a/checkpoint-2", **more), whole)
        assert len([*(tmp_path / "b").rglob("aggregation*")]) == 2

    on(2, work)


def test_accelerate_resumes_a_model_with_two_optimizers(on, tmp_path):
    def work(runs, _):
        def step():
            accelerator.backward(model(torch.randn(2, 4)).square().sum())
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            return runs.snapshot(model)

        torch.manual_seed(comm.rank())
        accelerator, model = runs.make_accelerator(), torch.nn.Linear(4, 4)
        optimizers = [torch.optim.Muon([model.weight]), torch.optim.Adam([model.bias])]
        model, optimizers = integrations.accelerate.prepare(
            accelerator, model, optimizers, "localsgd:period=3"
        )
        assert_alike_on_all_ranks(step())
        step()
        accelerator.save_state(tmp_path)
        expected = step()
        assert_alike_on_all_ranks(step())
        accelerator.load_state(tmp_path)
        assert_same(step(), expected)

        def prepare(model, agg=aggbench.create(DILOCO)):  # noqa: B008 - Both models get it.
            integrations.accelerate.prepare(accelerator, model, torch.optim.SGD([model.bias]), agg)

        with pytest.warns(UserWarning, match="no optimizer given to prepare has 'weight'"):
            prepare(torch.nn.Linear(4, 4))
        with pytest.raises(InputError, match="another model has this strategy"):
            prepare(torch.nn.Linear(4, 4))

    on(2, work)


def test_the_mean_is_taken_of_any_weights_in_any_mode(on, tmp_path):
    def work(runs, reference):
        accelerator, model = runs.make_accelerator(), torch.nn.BatchNorm1d(4)
        model, optimizer = integrations.accelerate.prepare(
            accelerator, model, runs.adam(model), DILOCO
        )
        # After a step on the gradient's sign, as Lion takes, the ranks have the same magnitudes.
        model.bias.data = torch.tensor([0.5, 0.5, -0.5, -0.5]).roll(comm.rank())
        model.num_batches_tracked += 2 * comm.rank()
        own = runs.snapshot(model)
        with torch.inference_mode(), integrations.accelerate.averaged_weights(model):
            assert_same(model.bias.data, reference.mean(own["bias"]))
            assert model.num_batches_tracked == 1
        assert_same(runs.snapshot(model), own)
        accelerator.backward(model(torch.randn(3, 4)).square().sum())
        optimizer.step()
        assert_alike_on_all_ranks(dict(model.named_parameters()))

    on(2, work)


def test_a_stock_checkpoint_that_is_loaded_over_the_mean_stays(on, tmp_path):
    def work(runs, _):
        stock, model = runs.make_accelerator(), torch.nn.Linear(4, 4)
        stock.prepare(model, runs.adam(model))
        stock.save_state(tmp_path)
        saved, accelerator, model = (
            runs.snapshot(model),
            runs.make_accelerator(),
            torch.nn.Linear(4, 4),
        )
        integrations.accelerate.prepare(accelerator, model, runs.adam(model), DILOCO)
        model.bias.data += comm.rank()
        with integrations.accelerate.averaged_weights(model):
            accelerator.load_state(tmp_path)
        assert_same(runs.snapshot(model), saved)

    on(2, work)


def test_a_process_with_no_launcher_and_no_group_trains_as_usual(on, tmp_path):
    def work(runs, _):
        dist.destroy_process_group()
        with runs.mock.patch.dict(runs.os.environ):
            for name in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
                runs.os.environ.pop(name, None)
            for framework in "transformers", "accelerate":
                stock = runs.Run(tmp_path / framework)(framework)
                run = runs.Run(tmp_path / "ours" / framework, f"hierarchical:between=({DILOCO})")
                with pytest.warns(UserWarning, match="one process"):
                    assert_same(run(framework).weights, stock.weights)
            assert not dist.is_initialized()

    on(1, work)
