package Regent::Command::Undrain;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

sub flags           ($self) { return qw(force yes|y dry-run json) }
sub most_arguments  ($self) { return 1 }
sub changes_cluster ($self) { return 1 }

sub run ($self, $name = undef) {
    my $id = $self->named_server($name);
    return $self->operate(
        sub ($) { "Undrain $id?" },
        action => 'undrain',
        server => $id,
        force  => $self->option('force')
    );
}

1;

__END__

=head1 NAME

regent undrain - put a drained server back into service

=head1 SYNOPSIS

  regent undrain SERVER [--conf FILE] [--force] [--yes] [--dry-run] [--json]

=head1 DESCRIPTION

Attaches the server if it does not replicate, makes it read-only and a semi-sync acker if it was, waits until it has
caught up, and then lets it be elected and given reads again. If any of that fails, it stays drained.

=head1 OPTIONS

=over

=item --force

Only end the drain, whatever state the server and the primary are in.

=item --yes, --dry-run, --json

Do not ask; only show the plan; print the plan or the record as JSON.

=back

=head1 EXIT CODES

0 done, 1 refused, 2 bad usage or config, 20 failed and needs an operator.

=cut
