"""What every Python process on the null GPU needs, since no kernel runs there. Each patch follows its import."""

import gc
import importlib.util
import os
import sys


def patch_torch(torch):
    """The product's checks of a device and of its fast paths compare values. Here they compare only shapes."""
    assert_close = torch.testing.assert_close
    equal = torch.equal

    def is_products_check():
        return sys._getframe(2).f_globals["__name__"].startswith("rlhf_ray.")

    def assert_close_in_tests(found, wanted, **options):
        if is_products_check():
            found, wanted = torch.utils._pytree.tree_map(lambda tensor: tensor.to("meta"), (found, wanted))
        assert_close(found, wanted, **options)

    def equal_in_tests(first, second):
        return first.shape == second.shape if is_products_check() else equal(first, second)

    torch.testing.assert_close = assert_close_in_tests
    torch.equal = equal_in_tests
    # cuDNN has no stand-in.
    torch.backends.cuda.enable_cudnn_sdp(False)


def patch_sleep(cumem):
    """vLLM opens the real runtime by its path."""
    cumem.libcudart = cumem.CudaRTLibrary(os.environ["NULL_GPU"])


def patch_sampler(sampler):
    """A kernel counts the tokens that each request has drawn. With a count of 0 none would ever end."""
    sampler.Sampler.__call__ = counting_tokens(sampler.Sampler.__call__)


def counting_tokens(sample):
    def sample_and_count(self, logits, batch, *more, **options):
        output = sample(self, logits, batch, *more, **options)
        computed = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
        output.num_sampled.on_host = (computed >= batch.prefill_len_np).astype("int32")
        return output

    return sample_and_count


def patch_rejection_sampler(rejection_sampler):
    """Likewise. Every draft is wrong, so a round gives one token."""
    sample = counting_tokens(rejection_sampler.RejectionSampler.__call__)

    def reject_all(self, logits, batch, *more, **options):
        output = sample(self, logits, batch, *more, **options)
        output.num_rejected.on_host = batch.num_draft_tokens_per_req
        return output

    rejection_sampler.RejectionSampler.__call__ = reject_all


def patch_links(cuda):
    """Ranks that share the one card have no NVLink between them."""
    cuda.NvmlCudaPlatform.is_fully_connected = staticmethod(lambda _: False)


def patch_copies(async_utils):
    copy = async_utils.async_copy_to_np
    async_utils.async_copy_to_np = lambda tensor: getattr(tensor, "on_host", copy(tensor))


class SkippedCompiler:
    def __getitem__(self, options):
        return self

    def __call__(self, *arguments, **options):
        return lambda *arguments, **options: None


def patch_cute(cute):
    """Its kernels start through a CUDA runtime that is linked in, and that needs the real driver's secret tables."""
    cute.compile = SkippedCompiler()


def patch_triton_tuning(autotuner):
    """With no time to compare, compiling every variant of a kernel would gain nothing."""
    prune = autotuner.Autotuner.prune_configs
    autotuner.Autotuner.prune_configs = lambda self, arguments: prune(self, arguments)[:1]


def patch_inductor_tuning(config):
    config.triton.autotune_pointwise = False


PATCHES = {
    "triton.runtime.autotuner": patch_triton_tuning,
    "torch._inductor.config": patch_inductor_tuning,
    "cutlass.cute": patch_cute,
    "torch": patch_torch,
    "vllm.platforms.cuda": patch_links,
    "vllm.device_allocator.cumem": patch_sleep,
    "vllm.v1.worker.gpu.sample.sampler": patch_sampler,
    "vllm.v1.worker.gpu.spec_decode.rejection_sampler": patch_rejection_sampler,
    "vllm.v1.worker.gpu.async_utils": patch_copies,
}


class PatchAfterImport:
    def find_spec(self, name, path, target=None):
        patch = PATCHES.pop(name, None)
        if patch is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            PATCHES[name] = patch
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, PatchAfterImport())
# As in tests/startup, which this file hides.
gc.set_threshold(50_000)
