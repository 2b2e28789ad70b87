"""A pretend CUDA device, on which the GPU path is tested without a GPU.

Its tensors say that they are on cuda:0, and their numbers are computed by the CPU's kernels. It has CUDA's autocast
lists and its rules on mixing devices, lists each time that the host would wait, and replays captured graphs.
It says nothing of cuDNN, our GPU kernels, races between streams, NCCL or speed.

    @on_pretend_gpu
    def test_a_sum_is_read_once_on_the_pretend_gpu():
        with waits.recorded() as found:
            torch.ones(3, device="cuda").sum().item()
        assert len(found) == 1
"""
