from tests.formats.nanopore_files import write_data_set

SMALL = ["--layers", 2, "--width", 24, "--window", 96, "--batch", 8]


def make(folder):
    write_data_set(folder)
    return ["--data", folder, *SMALL, "--schedule", "100 steps"], [folder / "test_reads"]
