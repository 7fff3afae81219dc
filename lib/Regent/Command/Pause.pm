package Regent::Command::Pause;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use Regent::Config::Time 'time_text';

sub flags ($self) { return qw(for=s reason=s yes|y dry-run json) }

sub run ($self) {
    my $result = $self->request(action => 'pause', $self->signature, dry_run => $self->option('dry-run'));
    my $until  = $result->{paused}{until} ? time_text($result->{paused}{until}) : q{'regent resume'};
    $self->print_result($result, ($self->option('dry-run') ? 'Would pause' : 'Paused') . " until $until.");
    return 0;
}

1;

__END__

=head1 NAME

regent pause - watch, but do not act

=head1 SYNOPSIS

  regent pause [--conf FILE] [--for TIME] [--reason TEXT] [--dry-run] [--json]

=head1 DESCRIPTION

For work on the whole cluster; for one server, use C<regent drain>. Until C<regent resume>, or for a time such as C<30m>, the monitor does not fail over, demote, reopen,
rejoin or start a scheduled switch, and the guard is disarmed. Commands that you run still work. The pause outlasts a
restart of the monitor. C<regent status> shows who paused, and why; one without an end raises an alert after
C<remind_after>.

=head1 EXIT CODES

0 done, 1 refused, 2 bad usage or config.

=cut
