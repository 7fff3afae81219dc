package Regent::Command::Drain;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use Regent::Config::Time 'duration';

sub flags           ($self) { return qw(reason=s for=s to=s wait=s kill-blockers force yes|y dry-run json) }
sub most_arguments  ($self) { return 1 }
sub changes_cluster ($self) { return 1 }

sub run ($self, $name = undef) {
    my $id = $self->named_server($name);
    return $self->operate(
        sub ($plan) { $plan->{winner} ? "Switch to $plan->{winner}, and drain $id?" : "Drain $id?" },
        $self->signature,
        action        => 'drain',
        server        => $id,
        to            => $self->server_id($self->option('to')),
        wait          => duration('--wait', $self->option('wait')),
        kill_blockers => $self->option('kill-blockers'),
        force         => $self->option('force'),
    );
}

1;

__END__

=head1 NAME

regent drain - take one server out of service, for maintenance

=head1 SYNOPSIS

  regent drain SERVER [--conf FILE] [--reason TEXT] [--for TIME] [--force] [--yes] [--dry-run] [--json]

=head1 DESCRIPTION

Until C<regent undrain>, the server is not elected, repaired, alerted on or given reads, and you may stop it. It goes on
replicating while it runs. If it is the primary, that is switched first. The rest of the cluster stays watched.

It is refused if it would leave no replica that could be promoted, or too few that acknowledge commits.

=head1 OPTIONS

=over

=item --reason TEXT

Shown by C<regent status>.

=item --for TIME

End the drain by itself after a time such as C<2h>, whatever state the server is in.

=item --force

Do without a candidate, and let semi-sync wait for fewer replicas meanwhile. A pair needs this.

=item --to SERVER, --wait TIME, --kill-blockers

For the switch, as in C<regent switch>.

=item --yes, --dry-run, --json

Do not ask; only show the plan; print the plan or the record as JSON.

=back

=head1 EXIT CODES

0 done, 1 refused, 2 bad usage or config, 20 failed and needs an operator.

=cut
