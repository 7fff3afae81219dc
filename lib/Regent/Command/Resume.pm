package Regent::Command::Resume;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

sub flags ($self) { return qw(without-semisync yes|y dry-run json) }

sub run ($self) {
    my $result = $self->request(
        action           => 'resume',
        without_semisync => $self->option('without-semisync'),
        dry_run          => $self->option('dry-run')
    );
    $self->print_result($result,
        $self->option('dry-run')
        ? 'Would end any pause and cooldown.'
        : 'Resumed: any pause and cooldown have ended. If the primary is down, a failover follows.');
    return 0;
}

1;

__END__

=head1 NAME

regent resume - end a pause or a cooldown

=head1 SYNOPSIS

  regent resume [--conf FILE] [--without-semisync] [--dry-run] [--json]

=head1 DESCRIPTION

Lets the monitor act again. It also acknowledges a loss of writes, which C<regent status> and the page then no longer show.
If the primary is dead at that moment, a failover follows.

=head1 OPTIONS

=over

=item --without-semisync

Strict semi-sync has been turned off on purpose, and C<regent status> is no longer to be red for that.

=back

=head1 EXIT CODES

0 done, 1 refused, 2 bad usage or config.

=cut
