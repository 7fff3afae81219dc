package Regent::Command::Reopen;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

sub flags           ($self) { return qw(yes|y dry-run json) }
sub most_arguments  ($self) { return 1 }
sub changes_cluster ($self) { return 1 }

sub run ($self, $name = undef) {
    return $self->operate(
        sub ($plan) { "Open $plan->{primary} for writes?" },
        action  => 'reopen',
        primary => $self->server_id($name)
    );
}

1;

__END__

=head1 NAME

regent reopen - open a primary that Regent keeps closed for lack of proof

=head1 SYNOPSIS

  regent reopen [SERVER] --conf FILE [--yes] [--dry-run] [--json]

=head1 DESCRIPTION

After a restart, a monitor opens the primary only when it can prove that no other server has been promoted and that
none has more. With replicas out of reach it cannot. This shows what is not proved and what that risks, asks, and opens
the primary on your word. With too few semi-sync ackers, it lowers the count until they are back; that also frees a
primary whose commits wait.

It refuses while another server is writable, or one that can be reached has more.

Name SERVER if the servers do not show which is the primary, or to go back to a former primary whose successor is lost
and has no replica.

=head1 OPTIONS

=over

=item --yes, --dry-run

Do not ask; or only show the plan and its risks.

=back

=head1 EXIT CODES

0 done, 1 refused, 2 bad usage or config, 10 open but needs attention, 20 failed and needs an operator.

=cut
