package Regent::Route::Script;

use v5.26;
use warnings;
use experimental 'signatures';

# Runs one of the user's scripts. The configured text is a shell fragment; Regent's arguments reach it through
# "$@", so the shell never interprets them.

use Exporter 'import';
use Regent::Node::Bundle;
use Regent::Util::Excerpt;
use Regent::Util::Program 'run_program';

our @EXPORT_OK = qw(run_script);

# %script: name, command, arguments, seconds, log, secrets, abort, env. Resolves to the exit code.
sub run_script (%script) {
    my $excerpt   = Regent::Util::Excerpt->new(secrets => $script{secrets});
    my @libraries = grep { length } $ENV{PERL5LIB}, Regent::Node::Bundle::library();    # for MHA::DBHelper
    my $running   = run_program(
        %script{qw(name seconds abort)},
        command     => ['/bin/sh', '-c', qq{$script{command} "\$@"}, $script{name}, $script{arguments}->@*],
        env         => { ($script{env} // {})->%*, PERL5LIB => join ':', @libraries },
        on_output   => sub ($piece) { $excerpt->add($piece) },
        with_stderr => 1,
        may_linger  => 1,
    );
    return $running->on_ready(sub (@) { $script{log}->info("$script{name}: $_") for $excerpt->lines });
}

1;
