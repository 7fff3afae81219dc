package Regent::Command::Monitor;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use Regent::Service::Monitor;

sub flags ($self) { return 'observe' }

sub run ($self) {
    return Regent::Service::Monitor->new(config => $self->config, policy => { observe => $self->option('observe') })
        ->run->get;
}

1;

__END__

=head1 NAME

regent monitor - watch a cluster, and fail over when its primary dies

=head1 SYNOPSIS

  regent monitor --conf FILE [--global-conf FILE] [--observe]

=head1 DESCRIPTION

Runs in the foreground.

=cut
