package Regent::Command::Roll;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use Regent::Config::Time 'duration';
use Regent::Util::Error 'fail';

use constant LONGEST_COMMAND => 8192;

sub flags           ($self) { return qw(run=s cancel wait=s kill-blockers force yes|y dry-run json) }
sub changes_cluster ($self) { return !$self->option('cancel') }

sub run ($self) {
    my $command = $self->option('run');
    fail(usage => '--run takes a shell command of up to ' . LONGEST_COMMAND . ' bytes')
        if defined $command && ($command !~ /\S/ || length $command > LONGEST_COMMAND);
    fail(usage => '--cancel does not take --run') if $self->option('cancel') && defined $command;
    return $self->_cancel                         if $self->option('cancel');
    return $self->operate(
        sub ($plan) { 'Restart ' . join(', ', $plan->{order}->@*) . '?' },
        $self->signature,
        action        => 'roll',
        command       => $command,
        wait          => duration('--wait', $self->option('wait')),
        kill_blockers => $self->option('kill-blockers'),
        force         => $self->option('force'),
    );
}

sub _cancel ($self) {
    my $result  = $self->request(action => 'cancel_roll', dry_run => $self->option('dry-run'));
    my $verb    = $self->option('dry-run') ? 'Would end' : 'Ended';
    my $current = $result->{roll} && $result->{roll}{current};
    $self->print_result(
        $result,
        $result->{roll} ? "$verb the roll $result->{roll}{id}." : 'No roll is unfinished.',
        $current        ? "If $current->{server} is still drained, 'regent undrain $current->{server}' ends that." : ()
    );
    return 0;
}

1;

__END__

=head1 NAME

regent roll - restart every server in turn, with one switch

=head1 SYNOPSIS

  regent roll [--conf FILE] [--run COMMAND] [--force] [--yes] [--dry-run] [--json]
  regent roll [--conf FILE] --cancel

=head1 DESCRIPTION

Drains each server, restarts it with C<stop_command> and C<start_command>, waits until it has caught up, and undrains it.
The primary comes last, after a switch. A running monitor carries it out, and fails over meanwhile if it has to.

It stops at the first failure, or on Ctrl-C, and leaves that server drained. Run it again to go on from there.

=head1 OPTIONS

=over

=item --run COMMAND

Run this shell command on each server's host instead, as C<ssh_user>. It must restart the server, and may upgrade it or
reboot the host. It gets REGENT_SERVER (the section), REGENT_HOST and REGENT_PORT. It runs again for a server on which it
was not seen to succeed.

=item --cancel

Stop the roll, and forget how far it has come.

=item --force

As for C<regent drain>. A pair needs this.

=item --wait TIME, --kill-blockers

For the switch, as in C<regent switch>.

=item --yes, --dry-run, --json

Do not ask; only show the plan; print the plan or the record as JSON.

=back

=head1 EXIT CODES

0 done, 1 refused with nothing changed, 2 bad usage or config, 20 it has stopped halfway.

=cut
