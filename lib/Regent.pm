package Regent;

use v5.26;
use warnings;
use experimental 'signatures';

our $VERSION = '0.1.0';

1;

__END__

=head1 NAME

Regent - automated primary failover and online switch for MySQL and MariaDB

=head1 DESCRIPTION

Regent is used through its commands; see L<regent>. Its modules are not a public interface.

=head1 LICENSE

This is free software; you can redistribute it and modify it under the same terms as Perl itself.

=cut
