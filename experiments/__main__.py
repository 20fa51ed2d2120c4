"""The `hitan` command, which hands each verb to its module."""

import sys
from importlib import import_module, metadata

VERBS = {
    "cv": ("experiments.cv", "Cross-validate HiTAN or another method on a cohort"),
    "predict": ("experiments.predict", "Score a cine or a manifest with a trained model"),
    "compare": ("experiments.compare", "Test runs on the same cases against each other"),
    "paper": ("experiments.paper", "Make the paper's tables and figures on your own cohort"),
    "perfusion": ("experiments.perfusion", "Measure curves, maps and the direction of enhancement"),
    "port": ("experiments.port", "Export weights to PyTorch or ONNX, or import them"),
    "check": ("data_pipeline.check", "Show what is seen in a cine or a manifest, and every problem"),
    "prepare": ("data_pipeline.prepare", "Prepare a cohort ahead of training, or save it as one .npz"),
    "phantom": ("data_pipeline.phantom", "Write a simulated cohort"),
    "profiling": ("experiments.profiling", "Profile the compiled steps"),
    "benchmark": ("experiments.benchmark", "Time training and inference beside PyTorch"),
}

USAGE = """\
usage: hitan VERB [ARGUMENTS]

Train and study HiTAN, a thyroid-nodule classifier for contrast-enhanced ultrasound. For research use only.

{verbs}

`hitan VERB --help` explains each. Example: hitan cv --quick --out runs/demo\
""".format(verbs="\n".join(f"  {verb:<11}{summary}" for verb, (_, summary) in VERBS.items()))


def main(argv: list[str] | None = None) -> None:
    verb, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if verb in ("--help", "-h", "help"):
        print(USAGE)
    elif verb == "--version":
        print(metadata.version("hitan-jax"))
    elif verb in VERBS:
        sys.argv[0] = f"hitan {verb}"  # the name that the verb's help and messages show
        import_module(VERBS[verb][0]).main(arguments)
    else:
        print(f"error: {verb} is not a verb. Choose from: {', '.join(VERBS)}.", file=sys.stderr)
        raise SystemExit(2)


if __name__ == "__main__":
    main()
