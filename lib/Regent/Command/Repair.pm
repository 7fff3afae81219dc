package Regent::Command::Repair;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use Regent::Util::Error 'fail';

sub flags           ($self) { return qw(errant yes|y dry-run json) }
sub changes_cluster ($self) { return 1 }

sub run ($self) {
    fail(usage => 'say what to repair: --errant') if !$self->option('errant');
    return $self->operate(sub ($plan) { "Log these on $plan->{primary}?" }, action => 'repair');
}

1;

__END__

=head1 NAME

regent repair - make errant transactions harmless

=head1 SYNOPSIS

  regent repair --errant [--conf FILE] [--yes] [--dry-run] [--json]

=head1 DESCRIPTION

A transaction that was committed on a replica, and never on the primary, breaks replication when that replica is
promoted. This shows the plan, asks, and logs empty transactions with the same GTIDs on the primary. It changes no
data: if the errant transactions changed rows, C<regent rejoin --reseed> is the cure.

=head1 EXIT CODES

0 done, 1 refused or nothing to repair, 2 bad usage or config, 20 failed and needs an operator.

=cut
