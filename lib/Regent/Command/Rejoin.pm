package Regent::Command::Rejoin;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use Regent::Util::Error 'fail';

sub flags           ($self) { return qw(reseed yes|y dry-run json) }
sub most_arguments  ($self) { return 1 }
sub changes_cluster ($self) { return 1 }

sub run ($self, $name = undef) {
    my $id = $self->server_id($name) // fail(usage => 'name the server: regent rejoin SERVER --conf FILE');
    return $self->operate(
        sub ($plan) { "Destroy all data on $id, and copy $plan->{donor}?" },
        action => 'reseed',
        server => $id
    ) if $self->option('reseed');
    return $self->operate(sub ($plan) { "Attach $id to $plan->{primary}?" }, action => 'rejoin', server => $id);
}

1;

__END__

=head1 NAME

regent rejoin - attach a server that has come back

=head1 SYNOPSIS

  regent rejoin SERVER --conf FILE [--reseed] [--yes] [--dry-run] [--json]

=head1 DESCRIPTION

Makes a former primary, or a replica that was left behind, a replica of the current primary, if that is safe. A server
with transactions that the primary lacks stays fenced: they are named, and saved as a binlog in the manager's directory.
SERVER is a host, host:port or section name.

=head1 OPTIONS

=over

=item --reseed

Destroy the server's data, and copy a healthy replica: with the CLONE plugin on MySQL 8 and later, with
C<mariadb-backup> over SSH on MariaDB. The server's own transactions are saved first. It needs C<start_command>, and on
MariaDB C<stop_command>. After an interruption, run it again.

=item --yes, --dry-run

Do not ask; or only show the plan.

=back

=head1 EXIT CODES

0 done, 1 refused or undone, 2 bad usage or config, 20 failed and needs an operator.

=cut
