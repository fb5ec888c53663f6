"""Time every feature beside its peers.

python benchmarks/run.py                 # print every ratio
python benchmarks/run.py solver fits     # only these groups
python benchmarks/run.py --save          # also rewrite the table and chart in docs/
"""

import argparse
import warnings

import closed_form
import descent
import groups
import interfaces
import jax
import layers
import many_targets
import online
import programs
import report
import sparse
from first_calls import generate_first_calls_cases
from scipy.linalg import LinAlgWarning
from timing import measure_case

GROUPS = {
    group.__name__.removeprefix("generate_").removesuffix("_cases"): group
    for group in (
        closed_form.generate_solver_cases,
        closed_form.generate_nearby_cases,
        closed_form.generate_very_tall_cases,
        closed_form.generate_ill_conditioned_cases,
        closed_form.generate_many_small_cases,
        closed_form.generate_factorization_cases,
        closed_form.generate_streams_cases,
        programs.generate_heads_cases,
        programs.generate_activation_stream_cases,
        programs.generate_one_collinear_fit_cases,
        layers.generate_layer_overhead_cases,
        layers.generate_evidence_cases,
        many_targets.generate_many_targets_cases,
        groups.generate_groups_cases,
        online.generate_rolling_cases,
        online.generate_posterior_cases,
        sparse.generate_lasso_cases,
        descent.generate_fits_cases,
        descent.generate_epochs_cases,
        descent.generate_defaults_cases,
        descent.generate_without_jit_cases,
        interfaces.generate_small_cases,
        interfaces.generate_inputs_cases,
        interfaces.generate_helpers_cases,
        generate_first_calls_cases,
    )
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("groups", nargs="*", help=f"any of: {' '.join(GROUPS)}")
    parser.add_argument("--save", action="store_true", help="rewrite the table and chart in docs/")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"unknown groups: {sorted(unknown)}")

    warnings.simplefilter("ignore", LinAlgWarning)  # From peers, whose answers are checked anyway.
    print(f"jax {jax.__version__} on {jax.default_backend()}")
    # Groups that do not run keep their saved rows.
    records = [r for r in report.load_results() if r["group"] not in (options.groups or GROUPS)]
    for name, group in GROUPS.items():
        for case in group() if name in (options.groups or GROUPS) else ():
            for record in [case] if group is generate_first_calls_cases else measure_case(case):
                print(report.format_line(record), flush=True)
                records.append({"group": name, **record})
    if options.save:
        report.save_results(sorted(records, key=lambda r: list(GROUPS).index(r["group"])))


if __name__ == "__main__":
    main()
