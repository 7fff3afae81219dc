package Regent::Route::Script;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Runs one of the user's scripts. The configured text is a shell fragment; Regent's arguments reach it through
# "$@", so the shell never interprets them.

use Exporter 'import';
use File::Temp;
use Regent::Node::Bundle;
use Regent::Util::Async qw(loop within);
use Regent::Util::Error 'fail';

our @EXPORT_OK = qw(run_script);

use constant LONGEST_OUTPUT => 65_536;

# %script: name, command, arguments, seconds, log, secrets, abort. Resolves to the exit code.
async sub run_script (%script) {
    my $output = File::Temp->new;     # a file, not a pipe: the script may leave a daemon behind
    my $exited = loop->new_future;
    my $pid    = loop->spawn_child(
        code => sub {
            setpgrp;
            local $SIG{PIPE}     = 'DEFAULT';
            local $ENV{PERL5LIB} = join ':', grep { length } $ENV{PERL5LIB},
                Regent::Node::Bundle::library();    # for MHA::DBHelper
            exec '/bin/sh', '-c', qq{$script{command} "\$@"}, $script{name}, $script{arguments}->@*;
        },
        setup   => [stdin => ['open', '<', '/dev/null'], stdout => $output, stderr => $output],
        on_exit => sub ($, $status, @) { $exited->done($status) },
    );
    my $outcome = Future->wait_any($exited->without_cancel, $script{abort} ? $script{abort}->without_cancel : ());
    my $status  = eval { await within($script{seconds}, $outcome, "$script{name} did not end") };
    my $error   = $@;
    kill KILL => -$pid, $pid if !$exited->is_ready;

    seek $output, 0, 0;
    read $output, my $text, LONGEST_OUTPUT;
    $text =~ s/\Q$_\E/xxx/g for sort { length $b <=> length $a } grep { length } $script{secrets}->@*;
    $script{log}->info("$script{name}: $_") for grep { /\S/ } split /\n/, $text;

    die $error                                                            if !defined $status;
    fail(hook => "$script{name} was killed by signal " . ($status & 127)) if $status & 127;
    return $status >> 8;
}

1;
