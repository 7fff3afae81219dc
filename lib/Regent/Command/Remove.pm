package Regent::Command::Remove;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use Regent::Config::Edit qw(check_writable remove_section);

sub flags           ($self) { return qw(force yes|y dry-run json) }
sub most_arguments  ($self) { return 1 }
sub changes_cluster ($self) { return 1 }

# The file comes last: until the server is detached, any monitor must know of it.
sub run ($self, $name = undef) {
    my ($id, $file) = ($self->named_server($name), $self->config->file);
    my $section = $self->config->find_server($id)->{section};
    check_writable($file);

    my %request = ($self->signature, action => 'remove', server => $id, force => $self->option('force'));
    my $answer  = $self->request(%request, dry_run => 1);
    my $plan    = $answer->{plan}
        // { refusals => [], actions => ["take $id out of the config; the monitor does not know it"] };
    my $exit = $self->review($plan, sub ($) { "Remove $id?" });
    return $exit if defined $exit;

    my $record = $self->request(%request);
    remove_section($file, $section)     if $record->{is_gone} || !$record->{error};
    return $self->print_record($record) if !$record->{is_gone};
    $self->print_result({ server => $id, outcome => 'done', exit => 0 }, "$id is no longer in $file.");
    return 0;
}

1;

__END__

=head1 NAME

regent remove - take a server out of the cluster

=head1 SYNOPSIS

  regent remove SERVER [--conf FILE] [--force] [--yes] [--dry-run] [--json]

=head1 DESCRIPTION

Stops the server's replication, has a running monitor let it go, and deletes its section from the config. Its data stays.
It is refused for the primary, for a server that has replicas, and if it would leave no replica that could be promoted,
or too few that acknowledge commits. Give any other manager the new file, and SIGHUP, before the next change.

=head1 OPTIONS

=over

=item --force

Remove a former primary that is out of reach: it is gone for good, and will not come back writable.

=item --yes, --dry-run, --json

Do not ask; only show the plan; print the plan or the record as JSON.

=back

=head1 EXIT CODES

0 done, 1 refused, 2 bad usage or config, 20 failed and needs an operator.

=cut
