import os

import pytest
from harness import build_text, run


def assert_one_line(result, status, *words):
    assert result.status == status, result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("memtrace: ") and all(word in line for word in words)


@pytest.mark.parametrize(
    ("arguments", "status", "word"),
    [
        (["--", "no-such-command"], 127, "not found"),
        (["--", ""], 127, "not found"),
        (["--", "/etc/passwd"], 126, "chmod"),
        (["--", "/"], 126, "cannot run"),
        (["attach", 2**22], 125, "no process"),
        (["attach", "abc"], 125, "--help"),
        (["attach", os.getpid(), "--duration", "nan"], 125, "--duration"),
        (["--depth", 0, "--", "true"], 125, "--depth"),
        (["--user", "no-such-user", "--", "true"], 125, "no user"),
        (["--json", "/no/such/folder/out.json", "--", "echo", "ran"], 125, "/no/such/folder"),
        (["./program"], 125, "memtrace -- ./program"),
        (["run"], 125, "CMD"),
    ],
)
@pytest.mark.ebpf
def test_bad_input_gets_one_line_and_its_status(arguments, status, word):
    result = run(*arguments)
    assert_one_line(result, status, word)
    assert result.stdout == ""


@pytest.mark.ebpf
def test_a_program_with_no_allocator_to_be_found_is_refused():
    source = "#include <stdlib.h>\nint main(void) { return !malloc(1); }"
    assert_one_line(
        run("run", "--no-guard", "--", build_text(source, "-static", "-s")), 125, "allocator"
    )


@pytest.mark.root
def test_a_lack_of_permission_names_the_capability(folder):
    assert_one_line(run("run", "--no-guard", "--", "true", as_user=True, cwd=folder), 125, "CAP_")
    doctor = run("doctor", as_user=True)
    assert doctor.status == 125 and "CAP_SYS_ADMIN" in doctor.stdout


@pytest.mark.root
@pytest.mark.ebpf
def test_a_lack_of_bcc_names_the_package():
    hide = 'mount -t tmpfs none /usr/lib/python3/dist-packages/bcc && exec "$@"'
    without_bcc = ["unshare", "--mount", "sh", "-c", hide, "sh"]
    assert_one_line(run("run", "--no-guard", "--", "true", under=without_bcc), 125, "python3-bpfcc")


@pytest.mark.root
@pytest.mark.ebpf
def test_doctor_passes_a_machine_that_has_everything():
    result = run("doctor")
    assert result.status == 0 and "LACKS" not in result.stdout
