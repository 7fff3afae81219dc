package Regent::Util::Program;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The one way to run an outside program on the manager: beside the loop, in a process group of its own, with a
# deadline. Its output comes through a pipe, so it needs no disk and can fill none.

use Exporter 'import';
use IO::Handle;
use Regent::Util::Async qw(loop within);
use Regent::Util::Error 'fail';

our @EXPORT_OK = qw(run_program output_of);

# A pipe holds 1 MB at most.
use constant { PIECE => 65_536, PIECES_IN_PIPE => 16 };

# Resolves to the exit code. %program:
#   name, seconds, abort (a Future that fails), env
#   command      a list; or `code`, a sub that is run in a child process and returns an exit code
#   on_output    takes each piece of the output, and may die to end the program
#   with_stderr  its errors count as output
#   may_linger   what it leaves running when it ends in time is let be, such as a daemon
async sub run_program (%program) {
    pipe my $reader, my $writer or fail(hook => "cannot run $program{name}: $!");
    my ($pid, $exited) = _start($writer, %program);
    close $writer;

    $reader->blocking(0);
    my $refused = loop->new_future;
    my $is_open = 1;
    my $read    = sub (@) {
        my $length = sysread $reader, my $piece, PIECE;
        $is_open = 0 if defined $length && !$length;
        loop->unwatch_io(handle => $reader, on_read_ready => 1) if !$is_open;
        return 0                                                if !$length || $refused->is_ready;
        eval { $program{on_output}->($piece); 1 } or $refused->fail($@);
        return 1;
    };
    loop->watch_io(handle => $reader, on_read_ready => $read);

    # The end of the program counts, and not that of its output, which a child may hold for ever.
    my $outcome = Future->wait_any(map { $_->without_cancel } $exited, $refused, $program{abort} // ());
    my $status  = eval { await within($program{seconds}, $outcome, "$program{name} did not end") };
    my $error   = $@;
    my $lingers = defined $status && $program{may_linger};
    kill KILL => -$pid, $exited->is_ready ? () : $pid if !$lingers;

    for (0 .. PIECES_IN_PIPE) { $read->() or last }
    loop->unwatch_io(handle => $reader, on_read_ready => 1);
    _discard_from($reader) if $is_open && $lingers;
    close $reader;

    die $error                                                             if !defined $status;
    die $refused->failure                                                  if $refused->is_failed;
    fail(hook => "$program{name} was killed by signal " . ($status & 127)) if $status & 127;
    return $status >> 8;
}

# Resolves to the output of a program that succeeds, and prints `most_bytes` at most.
async sub output_of (%program) {
    my $output = '';
    my $keep   = sub ($piece) {
        $output .= $piece;
        fail(hook => "$program{name} printed more than $program{most_bytes} bytes")
            if length $output > $program{most_bytes};
    };
    my $code = await run_program(%program, on_output => $keep);
    fail(hook => "$program{name} failed with status $code") if $code;
    return $output;
}

sub _start ($output, %program) {
    my $exited = loop->new_future;
    my $pid    = loop->spawn_child(
        code => sub {
            setpgrp;
            local @SIG{qw(PIPE HUP)} = ('DEFAULT') x 2;
            local %ENV = (%ENV, ($program{env} // {})->%*);
            return $program{code} ? $program{code}->() : exec($program{command}->@*) || 127;
        },
        setup =>
            [stdin => ['open', '<', '/dev/null'], stdout => $output, $program{with_stderr} ? (stderr => $output) : ()],
        on_exit => sub ($, $status, @) { $exited->done($status) },
    );
    return ($pid, $exited);
}

# A daemon would die of SIGPIPE at its next line. This reader lives as long as the daemon, and needs no manager.
sub _discard_from ($reader) {
    $reader->blocking(1);
    return loop->spawn_child(
        code    => sub { setpgrp; exec 'cat' },
        setup   => [stdin => $reader, map { $_ => ['open', '>', '/dev/null'] } qw(stdout stderr)],
        on_exit => sub (@) { },
    );
}

1;
