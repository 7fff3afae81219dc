package Regent::Command::Pause;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use Regent::Config::Time qw(duration time_text);
use Regent::Util::Error 'fail';

sub flags ($self) { return qw(for=s yes|y dry-run json) }

sub run ($self) {
    my $seconds = duration('--for', $self->option('for'));
    fail(usage => '--for takes a time above 0') if defined $seconds && !$seconds;
    my $result = $self->request(action => 'pause', seconds => $seconds, dry_run => $self->option('dry-run'));
    my $until  = $seconds ? time_text($result->{paused}{until}) : q{'regent resume'};
    $self->print_result($result, ($self->option('dry-run') ? 'Would pause' : 'Paused') . " until $until.");
    return 0;
}

1;

__END__

=head1 NAME

regent pause - watch, but do not act

=head1 SYNOPSIS

  regent pause --conf FILE [--for TIME] [--dry-run] [--json]

=head1 DESCRIPTION

For maintenance. Until C<regent resume>, or for a time such as C<30m>, the monitor does not fail over, demote, reopen,
rejoin or start a scheduled switch, and the guard is disarmed. Commands that you run still work. The pause outlasts a
restart of the monitor.

=head1 EXIT CODES

0 done, 1 refused, 2 bad usage or config.

=cut
