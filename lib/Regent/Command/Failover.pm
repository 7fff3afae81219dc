package Regent::Command::Failover;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

sub flags           ($self) { return qw(to=s accept-loss yes|y dry-run json) }
sub changes_cluster ($self) { return 1 }

sub run ($self) {
    return $self->operate(
        sub ($plan) { "Fail over from $plan->{primary} to $plan->{winner}?" },
        action      => 'failover',
        to          => $self->server_id($self->option('to')),
        accept_loss => $self->option('accept-loss'),
    );
}

1;

__END__

=head1 NAME

regent failover - replace a dead primary, by hand

=head1 SYNOPSIS

  regent failover [--conf FILE] [--to SERVER] [--accept-loss] [--yes] [--dry-run] [--json]

=head1 DESCRIPTION

Confirms that the primary is dead, shows the plan, asks, and then runs the same failover as the monitor does. A running
monitor carries it out. It is not held back by a pause, the cooldown or too few voters: you vouch that nobody else
is promoting a server. A primary that answers is never failed over; see C<regent switch>.

=head1 OPTIONS

=over

=item --to SERVER

Promote this one: a host, host:port or section name.

=item --accept-loss

Go on although transactions are, or may be, out of reach.

=item --yes, --dry-run

Do not ask; or only show the plan.

=item --json

Print the plan or the record as JSON. Progress then goes to standard error.

=back

=head1 EXIT CODES

0 done, 1 refused or undone, 2 bad usage or config, 10 the new primary is in place but something needs attention,
20 failed and needs an operator.

=cut
