"""The libraries that step many copies of a MuJoCo model: mjbatch on the CPU, and MuJoCo Warp on a GPU."""
