package Regent::Compat::Stop;

use v5.26;
use warnings;
use experimental 'signatures';

# masterha_stop.

use parent 'Regent::Compat::Status';

use Regent::Compat::StatusFile;
use Regent::Util::Async 'poll';

sub handle ($self, $file, $) {
    my ($state, $app) = ($file->read_state, $file->app);
    my $tell = sub ($exit, $text) { say $text; $exit };
    return $tell->(0, "MHA Manager is not running on $app(2:NOT_RUNNING).") if $state->{code} == 2;
    return $tell->(1, "Currently Failover is running on $app. Should not stop.")
        if $state->{code} == 50 && !$self->option('abort');

    my ($pid, $seconds) = ($state->{pid}, $self->option(abort_timeout => 5));
    my $end = sub ($signal) {
        kill($signal => $pid)
            && poll($seconds, sub { Future->done(!Regent::Compat::StatusFile::is_manager($pid)) })->get;
    };
    return $tell->(0, "Stopped $app successfully.") if $end->('TERM');
    say "Manager process $pid didn't stop in $seconds seconds.";
    return $self->option('abort')
        && $end->('KILL') ? $tell->(0, "Forced stopped $app.") : $tell->(1, "Failed to stop $app.");
}

1;
