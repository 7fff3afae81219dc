package Regent::Command::Rejoin;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use Regent::Util::Error 'fail';

sub flags           ($self) { return qw(reseed rewind yes|y dry-run json) }
sub most_arguments  ($self) { return 1 }
sub changes_cluster ($self) { return 1 }

sub run ($self, $name = undef) {
    my $id = $self->named_server($name);
    fail(usage => 'choose one: --rewind takes back its last transactions, --reseed replaces all its data')
        if $self->option('reseed') && $self->option('rewind');
    return $self->operate(
        sub ($plan) { "Destroy all data on $id, and copy $plan->{donor}?" },
        action => 'reseed',
        server => $id
    ) if $self->option('reseed');
    my $question =
        sub ($plan) { ($plan->{upto} ? 'Take these back, and attach' : 'Attach') . " $id to $plan->{primary}?" };
    return $self->operate($question, action => 'rejoin', server => $id, rewind => $self->option('rewind'));
}

1;

__END__

=head1 NAME

regent rejoin - attach a server that has come back

=head1 SYNOPSIS

  regent rejoin SERVER [--conf FILE] [--rewind | --reseed] [--yes] [--dry-run] [--json]

=head1 DESCRIPTION

Makes a former primary, or a replica that was left behind, a replica of the current primary, if that is safe. A server
with transactions that the primary lacks stays fenced: they are named, and saved as a binlog in the manager's directory.
SERVER is a host, host:port or section name.

=head1 OPTIONS

=over

=item --rewind

Take back the transactions that only this server has, and attach it. It shows them first, and whether a client may have
been told of them; they are kept in the manager's directory. What cannot be inverted, such as DDL, is refused before any
change. Once the server has caught up, the rows that were touched are compared with the primary's.

=item --reseed

Destroy the server's data, and copy a healthy replica, or else the primary: with the CLONE plugin on MySQL 8 and later, with
C<mariadb-backup> over SSH on MariaDB. The server's own transactions are saved first. It needs C<start_command>, and on
MariaDB C<stop_command>. C<regent check> says whether it could run. After an interruption, run it again.

=item --yes, --dry-run

Do not ask; or only show the plan.

=back

=head1 EXIT CODES

0 done, 1 refused or undone, 2 bad usage or config, 20 failed and needs an operator.

=cut
